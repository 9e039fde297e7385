"""Hand annotations for the tp axis, and the pins that they put on a graph's values."""

import re
import warnings
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from fnmatch import fnmatchcase
from typing import Any, TypeVar, cast

from torch import Tensor, nn

from autopar.errors import PlanError, did_you_mean
from autopar.ir import placement
from autopar.ir.graph import Graph, Node, Value
from autopar.ir.ops.base import is_capturing, primitive, rule
from autopar.ir.rules import Rule, elementwise
from autopar.ir.sharding.completion import Pin, Pins, weight_operand
from autopar.ir.sharding.data_axes import split_sequence

T = TypeVar("T", bound=Tensor)
_MARK = "_autopar_placement"


@dataclass(frozen=True)
class Shard:
    """Split along `dim`."""

    dim: int


@dataclass(frozen=True)
class Replicate:
    """Whole on every rank."""


@dataclass(frozen=True)
class ColWiseParallel:
    """Split a layer's output features; for an embedding, its width."""

    gather_output: bool = False


@dataclass(frozen=True)
class RowWiseParallel:
    """Split a layer's input features; for an embedding, its vocabulary."""


@dataclass(frozen=True)
class SequenceParallel:
    """Run a module, such as a norm, on parts of the sequence."""


@dataclass(frozen=True)
class PrepareLayerInput:
    """The placement of the activations that enter a module."""

    placement: Shard | Replicate


@dataclass(frozen=True)
class PrepareLayerOutput:
    """The placement of the activations that leave a module."""

    placement: Shard | Replicate


_OnModule = (
    ColWiseParallel | RowWiseParallel | SequenceParallel | PrepareLayerInput | PrepareLayerOutput
)
Annotation = _OnModule | Shard | Replicate  # The last two are for parameters.
Annotations = Mapping[str, Annotation | Sequence[Annotation]]  # By name, with * for any text.


def shard_tensor(tensor: T, placement: Shard | Replicate) -> T:
    """Say how tp places a parameter or, within `forward`, an activation. Use the result."""
    if not isinstance(tensor, Tensor):
        raise PlanError("the arguments are shard_tensor(tensor, autopar.Shard(dim)).")
    pin = _pin(placement, tensor.ndim, "shard_tensor")
    if is_capturing():
        return cast(T, placed(tensor, pin if isinstance(pin, int) else None))
    if isinstance(tensor, nn.Parameter):
        setattr(tensor, _MARK, placement)
    return tensor


@primitive
def placed(x: Tensor, dim: int | None) -> Tensor:
    return x.clone()


@rule(placed)
def _placed(x: Value, dim: int | None) -> Rule:
    return elementwise(1)


def _pin(given: Any, ndim: int, what: str) -> Pin:
    if isinstance(given, Replicate):
        return placement.REPLICATE
    if not isinstance(given, Shard) or not isinstance(given.dim, int):
        raise PlanError(f"{what}: a placement is autopar.Shard(dim) or Replicate(), not {given!r}.")
    if not -ndim <= given.dim < ndim:
        raise PlanError(f"{what}: a tensor of {ndim} dims has no dim {given.dim}. Name another.")
    return given.dim % ndim


def check_annotations(model: nn.Module, annotations: Annotations) -> list[tuple[str, Annotation]]:
    """Each annotation, with each name that its pattern matches."""
    if not isinstance(annotations, Mapping):
        raise PlanError(
            'annotations are a dict, as in {"layers.*.up": autopar.ColWiseParallel()}, '
            f"not {annotations!r}."
        )
    modules = [name for name, _ in model.named_modules() if name]
    parameters = [name for name, _ in model.named_parameters(remove_duplicate=False)]
    found = []
    for pattern, given in annotations.items():
        for annotation in given if isinstance(given, list | tuple) else [given]:
            if not isinstance(annotation, Annotation):
                raise PlanError(
                    f"{pattern!r} is given {annotation!r}, which is not an annotation. "
                    "Give an instance, such as autopar.ColWiseParallel() or autopar.Shard(0)."
                )
            on_module = isinstance(annotation, _OnModule)
            names = modules if on_module else parameters
            matches = [name for name in names if fnmatchcase(name, str(pattern))]
            if not matches:
                general = dict.fromkeys(re.sub(r"\b\d+\b", "*", name) for name in names)
                raise PlanError(
                    f"{pattern!r} matches no {'module' if on_module else 'parameter'} of the model."
                    + (did_you_mean(str(pattern), general) or f" It has {', '.join(names[:6])} ….")
                )
            found += [(name, annotation) for name in matches]
    return found


def pins_of(graph: Graph, model: nn.Module, annotations: Annotations | None = None) -> Pins:
    """What `annotations` and the model's own `shard_tensor` calls ask of tp."""
    marked = [(n, getattr(p, _MARK)) for n, p in model.named_parameters() if hasattr(p, _MARK)]
    nodes = [node for node in graph.nodes() if node.op is placed]
    if not (marked or nodes or annotations):
        return {}
    pinner = _Pinner(graph, model)
    for name, annotation in marked:
        pinner.apply(name, annotation)
    for node in nodes:
        dim = node.args[1]
        pinner.pins[node.outputs[0]] = placement.REPLICATE if dim is None else dim
    for name, annotation in check_annotations(model, annotations or {}):
        pinner.apply(name, annotation)
    return pinner.pins


class _Pinner:
    def __init__(self, graph: Graph, model: nn.Module) -> None:
        self.graph, self.model = graph, model
        self.pins: dict[Value, Pin] = {}
        self.readers: dict[Value, list[Node]] = {}
        self.inside: dict[str, list[Node]] = {}  # A module's nodes, its children's included.
        for node in graph.nodes():
            for value in node.inputs:
                self.readers.setdefault(value, []).append(node)
            parts = node.module.split(".")
            for length in range(1, len(parts) + 1):
                self.inside.setdefault(".".join(parts[:length]), []).append(node)
        self.along_sequence = {
            node: option
            for block, options in zip(graph.blocks, split_sequence(graph, None))
            for node, option in zip(block.nodes, options)
        }
        self.values = {id(p): graph.parameters[name] for name, p in model.named_parameters()}

    def apply(self, name: str, annotation: Annotation) -> None:
        wanted = list(self._wanted(name, annotation))
        if not wanted:
            raise PlanError(
                f"{type(annotation).__name__} finds nothing to place in {name}: it does not run on "
                "this batch, or has no such weight or activation. Narrow the pattern."
            )
        for value, pin in wanted:
            if self.pins.setdefault(value, pin) != pin:
                warnings.warn(
                    f"{name} asks for another placement of {value.name or 'a tensor'} than an "
                    "earlier annotation, as can happen with tied weights. The earlier one holds.",
                    stacklevel=2,
                )

    def _wanted(self, name: str, annotation: Annotation) -> Iterator[tuple[Value, Pin]]:
        nodes = self.inside.get(name, [])
        match annotation:
            case Shard() | Replicate():
                value = self.values[id(self.model.get_parameter(name))]
                yield value, _pin(annotation, value.ndim, name)
            case ColWiseParallel() | RowWiseParallel():
                for node in nodes:
                    yield from _matrix_pin(node, rows=isinstance(annotation, RowWiseParallel))
                if getattr(annotation, "gather_output", False):
                    yield from self._wanted(name, PrepareLayerOutput(Replicate()))
            case SequenceParallel():
                for node in nodes:
                    option = self.along_sequence[node]
                    for value, shard in zip(node.outputs, option.outputs if option else ()):
                        if isinstance(shard, placement.Shard) and weight_operand(node) is None:
                            yield value, shard.dim
            case PrepareLayerInput(given) | PrepareLayerOutput(given):
                entering = isinstance(annotation, PrepareLayerInput)
                for value in self._crossing(nodes, entering):
                    yield from self._activation(value, _pin(given, value.ndim, name))

    def _crossing(self, nodes: list[Node], entering: bool) -> list[Value]:
        inside = set(nodes)
        if entering:
            found = [v for node in nodes for v in node.inputs if v.node not in inside]
        else:
            made = (value for node in nodes for value in node.outputs)
            found = [v for v in made if not inside.issuperset(self.readers.get(v, [None]))]
        return [value for value in dict.fromkeys(found) if value.has_data and not value.hoisted]

    def _activation(self, value: Value, pin: Pin) -> Iterator[tuple[Value, Pin]]:
        """A product's result lies as its weight decides, so there the pin goes to its readers."""
        assert value.node is not None
        moved = [
            reader.outputs[0]
            for reader in (self.readers.get(value, ()) if _reads_matrix(value.node) else ())
            if not _reads_matrix(reader)
            and (pin is placement.REPLICATE or reader.outputs[0].shape == value.shape)
        ]
        for target in moved or [value]:
            yield target, pin


def _reads_matrix(node: Node) -> bool:
    return weight_operand(node) is not None


def _matrix_pin(node: Node, rows: bool) -> Iterator[tuple[Value, Pin]]:
    """Rows are the factor that the product sums over, however the matrix is stored."""
    index = weight_operand(node)
    for option in node.rule.whole_options() if index is not None else ():
        assert index is not None
        shard = option.inputs[index]
        summed = option.factor in node.rule.rule.sums.split()
        if isinstance(shard, placement.Shard) and summed == rows:
            yield _stored(node.inputs[index], shard)
            return


def _stored(matrix: Value, shard: placement.Shard) -> tuple[Value, Pin]:
    """The parameter behind casts and transposes, and the same dim of it."""
    while (node := matrix.node) is not None and len(node.inputs) == 1:
        options = node.rule.following(1 + node.outputs.index(matrix), shard)
        if not options or not isinstance(source := options[0].inputs[0], placement.Shard):
            break
        matrix, shard = node.inputs[0], source
    return matrix, shard.dim
