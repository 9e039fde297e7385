"""A Job: the model, one global batch, the loss and the optimizer that a plan is made for."""

import contextlib
import copy
import inspect
import sys
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer

from autopar.errors import AutoparError, did_you_mean
from autopar.frontend.hf.config import PREFIX, from_config
from autopar.frontend.hf.prepare import keep_to_torch_ops
from autopar.frontend.job_fingerprint import fingerprint
from autopar.frontend.lazy.init import is_lazy, lazy_init, materialize_model
from autopar.frontend.optim.parts import copy_of
from autopar.frontend.optim.several import OneOrSeveral, as_one, is_optimizer
from autopar.frontend.user_code import blaming_user, import_file, seeded, source_digests
from autopar.ir.batch import flatten_batch

LossFunction = Callable[[Any, Any], torch.Tensor]
_REQUIRED = {"build_model": "the nn.Module", "example_batch": "one global batch"}
_OPTIONAL = ("compute_loss", "build_optimizer", "build_dataset")
_ARGUMENTS = {
    "compute_loss": ("model", "batch"),
    "build_optimizer": ("model",),
    "build_scheduler": ("optimizer",),
    "collate_fn": ("rows",),
}


def call_model(model: nn.Module, batch: Any) -> Any:
    if isinstance(batch, Mapping):
        return model(**batch)
    return model(*batch) if isinstance(batch, tuple | list) else model(batch)


def default_loss(model: nn.Module, batch: Any) -> torch.Tensor:
    """The output's `loss`, or the output itself if it is a scalar."""
    output = call_model(model, batch)
    loss = output.get("loss") if isinstance(output, Mapping) else getattr(output, "loss", output)
    if isinstance(loss, torch.Tensor) and loss.dim() == 0:
        return loss
    if isinstance(loss, torch.Tensor) and loss.shape == (1,):
        return loss.squeeze(0)
    raise AutoparError(
        f"the model returned {_kind(output)}, which is not a scalar and has no scalar `loss`. "
        "Put labels in the batch, or define compute_loss(model, batch)."
    )


def default_optimizer(model: nn.Module) -> Optimizer:
    trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
    if not trained:
        raise AutoparError("the model has no parameter that requires a gradient. Unfreeze some.")
    return torch.optim.AdamW(trained, fused=all(p.is_floating_point() for p in trained) or None)


class Job:
    def __init__(
        self,
        model: nn.Module,
        batch: Any,
        compute_loss: LossFunction | None = None,
        optimizer: OneOrSeveral | None = None,
    ) -> None:
        _expect(model, nn.Module, "the model must be an nn.Module")
        _expect(compute_loss, Callable | None, "compute_loss must be a function (model, batch)")
        if not is_optimizer(optimizer):
            _expect(
                optimizer,
                type(None),
                "the optimizer must be a torch.optim.Optimizer, or a list of them",
            )
        if not any(isinstance(leaf, torch.Tensor) for leaf in flatten_batch(batch)[0]):
            raise AutoparError(
                f"the example batch is {_kind(batch)}, with no tensor in it. "
                "Give one global batch: a tensor, or a tuple or dict of tensors."
            )
        keep_to_torch_ops(model)
        self.model = model
        self.batch = batch
        self.compute_loss: LossFunction = compute_loss or default_loss
        self.optimizer = as_one(optimizer) if optimizer else None
        self.name = type(model).__name__
        self.source: str | None = None
        self.sizes: tuple[int | None, int | None] = (None, None)
        self.assumed_sizes: dict[str, int] = {}  # By the flag that was left out.
        self._definitions: dict[str, Any] = {}
        self._read_in = Path()  # The file may leave it, as it is imported.

    @classmethod
    def from_file(cls, path: str | Path, batch: int | None = None, seq: int | None = None) -> "Job":
        """Read a model file, or `hf:MODEL_ID_OR_CONFIG_PATH`. The model is lazy."""
        source, folder = str(path), Path.cwd()
        definitions: dict[str, Any]
        if source.startswith(PREFIX):
            *functions, assumed = from_config(source, batch, seq)
            definitions = dict(zip(_REQUIRED, functions))
            place = Path(source.removeprefix(PREFIX))
            name = place.resolve().parent.name if place.name == "config.json" else place.name
            name = name.removesuffix(".json")
        elif batch is not None or seq is not None:
            raise AutoparError(
                f"--batch and --seq are for hf: models. Change example_batch() in {path} instead."
            )
        else:
            definitions = _read_definitions(Path(path).expanduser())
            name, assumed = Path(path).stem, {}
        with seeded(0):  # So that every rank has the same example.
            with lazy_init():
                model = _call(source, definitions, "build_model", nn.Module)
            example = _call(source, definitions, "example_batch", object)
        try:
            job = cls(model, example, definitions.get("compute_loss"))
        except AutoparError as error:
            raise AutoparError(f"{source}: {error}") from None
        job.name, job.source = name or job.name, source
        job.sizes, job.assumed_sizes, job._definitions = (batch, seq), assumed, definitions
        job._read_in = folder
        job.optimizer = job.build_optimizer(model)
        source_digests()  # Now, while the files still hold what was imported.
        return job

    def build_real_model(self, seed: int = 0) -> nn.Module:
        """Another model, with real weights, built as it would be without autopar."""
        if self.source is None:
            return materialize_model(copy.deepcopy(self.model), seed)
        with seeded(seed):
            return _call(self.source, self._definitions, "build_model", nn.Module)

    def build_optimizer(self, model: nn.Module) -> Optimizer:
        """A new optimizer for `model`: the file's, one like the Job's own, or else AdamW."""
        if "build_optimizer" in self._definitions:
            return as_one(
                _call(self.source, self._definitions, "build_optimizer", Optimizer, model)
            )
        if self.source is not None or self.optimizer is None:
            return default_optimizer(model)
        theirs = dict(model.named_parameters())
        swaps = {id(p): theirs[name] for name, p in self.model.named_parameters()}
        return copy_of(self.optimizer, swaps)

    def build_dataset(self) -> Any | None:
        if self.definition("build_dataset") is None:
            return None
        with seeded(0):
            dataset = _call(self.source, self._definitions, "build_dataset", object)
        if not (hasattr(dataset, "__getitem__") or hasattr(dataset, "__iter__")):
            raise AutoparError(
                f"{self.source}: build_dataset() must return a Dataset, not {_kind(dataset)}."
            )
        return dataset

    def definition(self, name: str) -> Callable[..., Any] | None:
        """An optional function of the model file, such as `collate_fn`."""
        found = self._definitions.get(name)
        if found is not None:
            _check_function(self.source, name, found)
        return found

    def fingerprint_sources(self) -> str | None:
        """A key for a capture cache; None if the Job has no source that would vouch for it."""
        if self.source is None:
            return None
        settings = {k: v for k, v in self._definitions.items() if not k.startswith("__")}
        return fingerprint(self.model, self.batch, self.compute_loss, settings)

    def __reduce_ex__(self, protocol: Any) -> Any:
        """Lazy weights cannot be sent to another process, so it reads the source again."""
        if self.source is None:
            return super().__reduce_ex__(protocol)
        module = getattr(self._definitions.get("__spec__"), "name", None)
        return _read_again, (module, self._read_in, self.source, *self.sizes), {"batch": self.batch}

    def __repr__(self) -> str:
        count = sum(parameter.numel() for parameter in self.model.parameters())
        lazy = ", lazy" if any(map(is_lazy, self.model.parameters())) else ""
        return f"Job({self.name}, {count:,} parameters{lazy})"


def _read_again(module: str | None, folder: Path, *arguments: Any) -> Job:
    with contextlib.chdir(folder):
        job = Job.from_file(*arguments)
    if module:  # The sender's name for the file, under which the batch's classes are pickled.
        sys.modules.setdefault(module, sys.modules[job._definitions["__name__"]])
    return job


def _read_definitions(path: Path) -> dict[str, Any]:
    definitions = dict(vars(import_file(path)))
    functions = [name for name, value in definitions.items() if callable(value)]
    for name, result in _REQUIRED.items():
        if name not in definitions:
            others = [other for other in functions if other not in (*_REQUIRED, *_OPTIONAL)]
            near = did_you_mean(name, others).replace("Did you mean", "Is it called")
            raise AutoparError(f"{path} has no {name}(), which must return {result}.{near} Add it.")
    for name in (name for name in (*_REQUIRED, *_OPTIONAL) if name in definitions):
        _expect(definitions[name], Callable, f"{path}: {name} must be a function")
        if name != "build_dataset":  # Only `run` calls it.
            _check_function(path, name, definitions[name])
    return definitions


def _check_function(source: str | Path | None, name: str, function: Any) -> None:
    _expect(function, Callable, f"{source}: {name} must be a function")
    arguments = _ARGUMENTS.get(name, ())
    try:
        # A decorator may supply arguments, so its own signature counts.
        inspect.signature(function, follow_wrapped=False).bind(*arguments)
    except ValueError:  # A built-in may not say what it takes.
        return
    except TypeError as error:
        raise AutoparError(
            f"{source}: autopar cannot call {name} ({error}). "
            f"Define it as {name}({', '.join(arguments)})."
        ) from None


def _call(
    source: str | None, definitions: dict[str, Any], name: str, kind: type, *args: Any
) -> Any:
    function = definitions[name]
    with blaming_user(f"{name}() of {source}"):
        result = function(*args)
    line = f":{function.__code__.co_firstlineno}" if hasattr(function, "__code__") else ""
    if not (kind is Optimizer and is_optimizer(result)):
        _expect(result, kind, f"{source}{line}: {name}() must return a torch {kind.__name__}")
    return result


def _expect(value: Any, kind: Any, rule: str) -> None:
    if not isinstance(value, kind):
        raise AutoparError(f"{rule}, not {_kind(value)}.")


def _kind(value: Any) -> str:
    if isinstance(value, torch.Tensor):
        return f"a tensor of shape {tuple(value.shape)}"
    return "None" if value is None else f"a value of type {type(value).__name__}"
