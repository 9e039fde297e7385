"""A pretend GPU: real values on tensors that say `cuda`, with NCCL's rules over gloo.

It fails on mixed devices, a host tensor given to NCCL, and a buffer that is touched before its
`wait`, and it counts the host's waits. It cannot show a kernel's speed, rounding or scratch memory.

    PYTHONPATH=tests/support python -m pretend_gpu autopar selftest  # any command, and its children
"""

import ctypes
import hashlib
import importlib.metadata
import importlib.util
import os
import subprocess
import tempfile
from pathlib import Path

HERE = Path(__file__).parent
LIBRARY = "PRETEND_GPU_LIBRARY"


def is_installed():
    return LIBRARY in os.environ


def environment():
    """The variables under which a Python process, and each that it starts, has pretend GPUs."""
    paths = [HERE / "startup", HERE.parent, *filter(None, [os.environ.get("PYTHONPATH")])]
    return {LIBRARY: str(_compiled()), "PYTHONPATH": os.pathsep.join(map(str, paths))}


def without(variables):
    paths = variables.get("PYTHONPATH", "").split(os.pathsep)
    kept = os.pathsep.join(path for path in paths if path != str(HERE / "startup"))
    return {name: text for name, text in variables.items() if name != LIBRARY} | {
        "PYTHONPATH": kept
    }


def _compiled():
    home, source = Path(importlib.util.find_spec("torch").origin).parent, HERE / "hooks.cpp"
    key = repr((home, importlib.metadata.version("torch"), source.read_text()))
    folder = HERE.parent.parent / "build"
    target = folder / f"pretend_gpu-{hashlib.sha256(key.encode()).hexdigest()[:12]}.so"
    if not target.exists():
        folder.mkdir(exist_ok=True)
        with tempfile.TemporaryDirectory(dir=folder) as scratch:  # Two workers may both build.
            made = Path(scratch, target.name)
            flags = ["-std=c++20", "-shared", "-fPIC", f"-I{home}/include", f"-L{home}/lib"]
            libraries = [f"-Wl,-rpath,{home}/lib", "-Wl,--no-as-needed", "-lc10", "-ltorch_cpu"]
            subprocess.run(["g++", *flags, source, "-o", made, *libraries], check=True)
            made.replace(target)
    return target


def install():
    """Call before torch is imported."""
    hooks = ctypes.CDLL(os.environ[LIBRARY])
    from pretend_gpu import cuda, kernels, nccl

    hooks.register_guard()
    cuda.install(hooks)
    kernels.install()
    nccl.install()
