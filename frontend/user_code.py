"""Importing and calling the user's code, and pointing at it when something fails."""

import contextlib
import functools
import hashlib
import importlib
import importlib.util
import os
import sys
import sysconfig
import traceback
import weakref
from collections.abc import Iterator
from importlib.machinery import SourceFileLoader
from pathlib import Path
from types import FunctionType, ModuleType, TracebackType
from typing import Any

import torch

from autopar.errors import AutoparError
from autopar.files import read_bytes

# As each module was when first seen: an edit after its import does not change the running code.
_digests: weakref.WeakKeyDictionary[ModuleType, str] = weakref.WeakKeyDictionary()
_model_folders: list[Path] = []
_PREFIX = "_autopar_model_"


@functools.cache
def origin(file: str) -> str:
    """Who a source file belongs to: "framework", "library" or "user"."""
    if file.startswith("<"):
        return "framework"
    path = Path(file).resolve()
    # In a checkout the layers are links out of the package's folder.
    package = Path(sys.modules["autopar"].__path__[0])
    ours = [package, *(child for child in package.iterdir() if child.is_symlink())]
    if any(path.is_relative_to(root.resolve()) for root in [*ours, Path(torch.__path__[0])]):
        return "framework"
    if {"site-packages", "dist-packages"} & set(path.parts):
        return "library"
    standard = [Path(sysconfig.get_path(name)).resolve() for name in ("stdlib", "scripts")]
    return "framework" if any(map(path.is_relative_to, standard)) else "user"


def user_line(where: BaseException | TracebackType | traceback.StackSummary | None) -> str:
    """Where the model's code was, as `file:line: source`; empty if no frame is the model's.

    When that is inside a library, the user's own line that led there follows.
    """
    frames = [frame for frame in _frames(where) if origin(frame.filename) != "framework"]
    own = [frame for frame in frames if origin(frame.filename) == "user"]
    shown = frames[-1:] + (own[-1:] if own and own[-1] is not frames[-1] else [])
    lines = (f"{frame.filename}:{frame.lineno}: {frame.line or ''}" for frame in shown)
    return "\n  called from ".join(line.removesuffix(": ") for line in lines)


def _frames(
    where: BaseException | TracebackType | traceback.StackSummary | None,
) -> list[traceback.FrameSummary]:
    if isinstance(where, traceback.StackSummary):
        return list(where)
    if not isinstance(where, BaseException):
        return list(traceback.extract_tb(where))
    frames = list(traceback.extract_tb(where.__traceback__))
    if isinstance(where, SyntaxError) and where.filename:
        frames.append(traceback.FrameSummary(where.filename, where.lineno, "", line=where.text))
    # torch wraps errors, and then the model's frames are in the first one.
    cause = where.__cause__ or where.__context__
    if cause is not None and frames and origin(frames[-1].filename) == "framework":
        frames += _frames(cause)
    return frames


def described(error: BaseException) -> str:
    return f"{type(error).__name__}: {error}{_at(error)}"


def _at(error: BaseException) -> str:
    return f"\n  at {line}" if (line := user_line(error)) else ""


@contextlib.contextmanager
def blaming_user(doing: str) -> Iterator[None]:
    """Turn whatever the user's code raises into an error that shows its line."""
    try:
        yield
    except (Exception, SystemExit) as error:
        if isinstance(error, AutoparError):
            raise AutoparError(f"{doing} failed: {error}{_at(error)}") from error
        if isinstance(error, SystemExit):
            cause = f"it called sys.exit({error.code!r}){_at(error)}"
            advice = (
                'Put script code, such as argument parsing, under `if __name__ == "__main__":`.'
            )
        else:
            cause = described(error)
            advice = "Make it work in plain PyTorch first."
            if isinstance(error, ModuleNotFoundError):
                advice = "Install that module, or put it beside the model file."
        raise AutoparError(f"{doing} failed: {cause}\n{advice}") from error


def import_file(path: Path) -> ModuleType:
    """Import a model file as Python would run it, under a name that shadows nothing, and seeded."""
    source = read_bytes(path)
    if path.suffix != ".py":
        raise AutoparError(
            f"{path} is not a Python file. Give a .py file with build_model and example_batch, "
            "or hf:MODEL_ID_OR_CONFIG_PATH."
        )
    file = path.resolve()
    _enter_folder(file.parent)
    unique = f"{_PREFIX}{hashlib.sha256(os.fsencode(file) + source).hexdigest()[:12]}"
    while unique in sys.modules:  # An earlier Job still needs its own classes and globals.
        unique += "_"
    # Pickles and exports name a class by its module, so its own name is best.
    is_free = file.stem.isidentifier() and file.stem not in {*sys.modules, *sys.stdlib_module_names}
    found = importlib.util.find_spec(file.stem) if is_free else None  # A package may come first.
    name = file.stem if found and found.origin == str(file) else unique
    spec = importlib.util.spec_from_loader(name, SourceFileLoader(name, str(file)))
    assert spec is not None
    module = sys.modules[name] = sys.modules[unique] = importlib.util.module_from_spec(spec)
    try:
        with blaming_user(f"importing {path}"), _script_arguments(file), seeded(0):
            exec(compile(source, file, "exec", dont_inherit=True), vars(module))
    except BaseException:
        for key in {name, unique}:
            sys.modules.pop(key, None)
        raise
    return module


@contextlib.contextmanager
def seeded(seed: int) -> Iterator[None]:
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(seed)
        yield


class ModelFiles:
    """Unpickling it imports the sender's model files, under the names that their classes have."""

    def __reduce__(self) -> tuple[Any, ...]:
        modules = [module for name, module in sys.modules.items() if name.startswith(_PREFIX)]
        return _import_again, ({module.__name__: module.__file__ for module in modules},)


def _import_again(files: dict[str, str]) -> ModelFiles:
    for name, file in files.items():
        if name not in sys.modules:
            sys.modules[name] = import_file(Path(file))
    return ModelFiles()


@contextlib.contextmanager
def _script_arguments(file: Path) -> Iterator[None]:
    """A model file that parses arguments must not be given ours."""
    arguments, sys.argv = sys.argv, [str(file)]
    try:
        yield
    finally:
        sys.argv = arguments


def _enter_folder(folder: Path) -> None:
    """Make `folder` importable, and forget other model files' neighbours of the same names."""
    for name, module in user_modules().items():
        top = name.partition(".")[0]
        file = Path(module.__file__ or "").resolve()
        homes = [home for home in _model_folders if home != folder]
        foreign = any(file == h / f"{top}.py" or file.is_relative_to(h / top) for h in homes)
        if foreign and ((folder / f"{top}.py").exists() or (folder / top).is_dir()):
            _rename_model_file(sys.modules.pop(name))
            sys.modules.pop(top, None)
    if folder not in _model_folders:
        _model_folders.append(folder)
    sys.path[:] = [str(folder), *(entry for entry in sys.path if entry != str(folder))]
    importlib.invalidate_caches()


def _rename_model_file(module: ModuleType) -> None:
    """It gives up its own name, and what it defines must still pickle."""
    for unique in (n for n, m in sys.modules.items() if m is module and n.startswith(_PREFIX)):
        for thing in vars(module).values():
            if isinstance(thing, type | FunctionType) and thing.__module__ == module.__name__:
                thing.__module__ = unique
        assert module.__spec__ is not None
        module.__name__ = module.__spec__.name = unique


def user_modules() -> dict[str, ModuleType]:
    """The imported modules that no version number describes."""
    found = {}
    for name, module in list(sys.modules.items()):
        file = vars(module).get("__file__") if type(module) is ModuleType else None
        if not file or "site-packages" in file or name in ("__main__", "__mp_main__"):
            continue
        if origin(file) == "user":
            found[name] = module
    return found


def source_digests() -> list[str]:
    digests = set()
    for module in user_modules().values():
        if module not in _digests:
            with contextlib.suppress(OSError):
                content = Path(module.__file__ or "").read_bytes()
                _digests[module] = hashlib.sha256(content).hexdigest()
        digests.add(_digests.get(module, ""))
    return sorted(digests)
