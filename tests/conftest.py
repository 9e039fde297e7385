import os
from collections.abc import Iterator

import pytest
import torch
from hypothesis import HealthCheck, settings

from autopar.runtime.launch import preload_in_ranks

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
    ]
)


@pytest.fixture(scope="session", autouse=True)
def _isolated_environment(tmp_path_factory: pytest.TempPathFactory) -> Iterator[None]:
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("AUTOPAR_CACHE", str(tmp_path_factory.mktemp("cache")))
        patch.setenv("AUTOPAR_TIMEOUT_S", os.environ.get("AUTOPAR_TIMEOUT_S", "120"))
        patch.delenv("AUTOPAR_DIST_CONTEXT", raising=False)
        yield


def pytest_runtest_setup(item: pytest.Item) -> None:
    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip("needs a CUDA device")
