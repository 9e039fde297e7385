"""Automatic parallelism for unmodified PyTorch models. `__init__.pyi` lists the public names."""

import importlib

import lazy_loader

__version__ = "0.1.0"
# On first use, so that launching a plan needs neither optuna nor scipy.
_public, _, _NAMES = lazy_loader.attach_stub(__name__, __file__)
__all__ = [name for name in _NAMES if name != "LightningStrategy"]  # That needs Lightning.


def __dir__() -> list[str]:
    return __all__


def __getattr__(name: str) -> object:
    if name in _NAMES:
        importlib.import_module("autopar.runtime.lower.passes")  # They may add Strategy fields.
    return _public(name)
