"""Automatic parallelism for unmodified PyTorch models. `__init__.pyi` lists the public names."""

import importlib

import lazy_loader

__version__ = "0.1.0"
# On first use, so that launching a plan needs neither optuna nor scipy.
_public, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)


def __getattr__(name: str) -> object:
    if name in __all__:
        importlib.import_module("autopar.runtime.lower.passes")  # They may add Strategy fields.
    return _public(name)
