import inspect
import os
import shutil
from collections.abc import Iterator

import pretend_gpu
import pytest
import torch
from hypothesis import HealthCheck, settings
from pretend_gpu import worker

from autopar.runtime.ranks.launch import preload_in_ranks

settings.register_profile(
    "autopar",
    derandomize=True,
    deadline=None,
    database=None,
    suppress_health_check=[HealthCheck.too_slow],
)
settings.load_profile("autopar")

# The fork server skips any of these that is not installed.
preload_in_ranks(
    [
        "pytest",
        "transformers.models.llama.modeling_llama",
        "transformers.models.gpt2.modeling_gpt2",
        "tests.support.warm_ranks",
    ]
)


@pytest.fixture(scope="session", autouse=True)
def _isolated_environment(tmp_path_factory: pytest.TempPathFactory) -> Iterator[None]:
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("AUTOPAR_CACHE", str(tmp_path_factory.mktemp("cache")))
        patch.setenv("AUTOPAR_TIMEOUT_S", os.environ.get("AUTOPAR_TIMEOUT_S", "120"))
        patch.delenv("AUTOPAR_DIST_CONTEXT", raising=False)
        yield


def _wants_gpu(item):
    return any(map(item.get_closest_marker, ("gpu", "pretend_gpu")))


@pytest.fixture(autouse=True)
def _cpu_ranks_unless_marked(request, monkeypatch):
    if torch.cuda.is_available() and not _wants_gpu(request.node):
        monkeypatch.setenv("AUTOPAR_DEVICE", "cpu")


def pytest_runtest_setup(item):
    has_real = torch.cuda.is_available() and not pretend_gpu.is_installed()
    if has_real and item.get_closest_marker("pretend_gpu"):
        pytest.skip("the pretend GPU needs a machine without a real one")
    if _wants_gpu(item) and not torch.cuda.is_available() and not shutil.which("g++"):
        pytest.skip("needs a GPU, or g++ to build the pretend one")


@pytest.hookimpl(tryfirst=True)
def pytest_pyfunc_call(pyfuncitem):
    """Without a GPU, a marked test's body runs in a process that has the pretend one."""
    if not _wants_gpu(pyfuncitem) or torch.cuda.is_available():
        return None
    names = inspect.signature(pyfuncitem.function).parameters
    worker.run(pyfuncitem.function, {name: pyfuncitem.funcargs[name] for name in names})
    return True


def pytest_sessionfinish():
    worker.stop()
