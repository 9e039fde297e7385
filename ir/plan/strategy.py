"""The Strategy: which passes run and how. A field that is not set is the search's to choose."""

import re
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self

from autopar.aliases import canonical
from autopar.errors import PlanError, did_you_mean
from autopar.files import parse, read_settings
from autopar.ir.mesh import ProcessMesh
from autopar.ir.plan.fields import (
    Field,
    choice,
    count,
    cut_points,
    flag,
    layer_counts,
    not_negative,
    positive,
)
from autopar.ir.plan.schedules import SCHEDULES

FIELDS: dict[str, Field] = {}


class Category:
    """A subclass declares the fields under one prefix. An instance shows them for one Strategy."""

    def __init_subclass__(cls, prefix: str) -> None:
        FIELDS.update({f"{prefix}.{k}": v for k, v in vars(cls).items() if isinstance(v, Field)})

    def __init__(self, strategy: "Strategy", prefix: str) -> None:
        vars(self).update(_strategy=strategy, _prefix=prefix)

    def __reduce__(self) -> tuple[Any, ...]:
        return Category, tuple(vars(self).values())

    if not TYPE_CHECKING:  # Hidden from type checkers, so that they still catch misspellings.

        def __getattr__(self, name: str) -> Any:
            return self._strategy[f"{self._prefix}.{name}"]

        def __setattr__(self, name: str, value: Any) -> None:
            self._strategy[f"{self._prefix}.{name}"] = value

        def __repr__(self) -> str:
            fields = self._strategy.to_dict().items()
            return repr({k: v for k, v in fields if k.startswith(f"{self._prefix}.")})


def _with_replicas(mesh: ProcessMesh, chosen: Mapping[str, Any]) -> list[bool]:
    return [True, False] if mesh.replicas > 1 else [True]


def _bucket_sizes(mesh: ProcessMesh, chosen: Mapping[str, Any]) -> list[int]:
    fused = chosen["dp_optimization.fuse_all_reduce_ops"] and chosen["sharding.stage"] < 2
    return [32, 4, 128, 512] if mesh.replicas > 1 and fused else [32]


class Amp(Category, prefix="amp"):
    dtype: str | None = choice(None, ["fp32", "bf16", "fp16", "fp8"])
    level: str = choice("O1", ["O1", "O2"])
    master_grad: bool = flag(True)
    init_loss_scaling: float = positive(65536)


class Recompute(Category, prefix="recompute"):
    mode: str = choice("none", ["none", "selective", "full"])
    layers: int | list[int] | None = layer_counts()


class Sharding(Category, prefix="sharding"):
    stage: int = choice(0, [0, 1, 2, 3])
    degree: int | None = count(None)


class GradientMerge(Category, prefix="gradient_merge"):
    micro_batches: int = count(1)


class Pipeline(Category, prefix="pipeline"):
    schedule: str = choice("1f1b", SCHEDULES)
    virtual_stages: int = count(1)
    split_spec: str | Mapping[str, str] | None = cut_points()


class MpOptimization(Category, prefix="mp_optimization"):
    allreduce_matmul_grad_overlapping: bool = flag(
        False, lambda mesh, _: [True, False] if mesh.tp > 1 else [False]
    )
    sequence_parallel: bool = flag(False)


class DpOptimization(Category, prefix="dp_optimization"):
    fuse_all_reduce_ops: bool = flag(True, _with_replicas)
    fuse_grad_size_in_MB: float = positive(32, _bucket_sizes)
    overlap_comm_calc: bool = flag(True, _with_replicas)


class EpOptimization(Category, prefix="ep_optimization"):
    overlap: bool = flag(False)
    fold_tp: bool = flag(False)
    # Assumed in predictions: the standard deviation of the experts' loads, over their mean.
    load_spread: float = not_negative(0.25)


class SepOptimization(Category, prefix="sep_optimization"):
    method: str = choice("all_to_all", ["all_to_all", "ring"])


class FusedPasses(Category, prefix="fused_passes"):
    linear_cross_entropy: bool = flag(False)


class Offload(Category, prefix="offload"):
    optimizer: bool = flag(False)
    activations: bool = flag(False)
    layers: int | list[int] | None = layer_counts()


class Compile(Category, prefix="compile"):
    enable: bool = flag(False)


class Strategy:
    """Settings by category (`s.sharding.stage`) or by dotted name (`s["sharding.stage"]`)."""

    amp: Amp
    recompute: Recompute
    sharding: Sharding
    gradient_merge: GradientMerge
    pipeline: Pipeline
    mp_optimization: MpOptimization
    dp_optimization: DpOptimization
    ep_optimization: EpOptimization
    sep_optimization: SepOptimization
    fused_passes: FusedPasses
    offload: Offload
    compile: Compile
    _pinned: dict[str, Any]

    def __init__(self, settings: "Strategy | Mapping[str, Any] | None" = None) -> None:
        pinned = settings.pinned() if isinstance(settings, Strategy) else _checked(settings)
        vars(self)["_pinned"] = pinned

    @classmethod
    def from_file(cls, path: str | Path) -> Self:
        settings = read_settings(path)
        try:
            for name, value in _flatten(settings):
                # YAML reads `stage:1` as one word, which then stands where a mapping should.
                if isinstance(value, str) and (tight := re.fullmatch(r"([\w.]+):(\w+)", value)):
                    raise PlanError(f"{tight[0]} lacks a space. Write {tight[1]}: {tight[2]}.")
                if value is None and FIELDS[_known(name)].default is not None:
                    raise PlanError(f"{name} has no value. Give one, or leave the field out.")
            return cls(settings)
        except PlanError as error:
            raise PlanError(f"{path}: {error}") from None

    @classmethod
    def from_assignments(cls, assignments: Iterable[str] | None) -> Self:
        """From texts such as `sharding.stage=1`; the last one for a field counts."""
        return cls(dict(map(_assignment, assignments or ())))

    def pinned(self) -> dict[str, Any]:
        return {name: self[name] for name in FIELDS if name in self._pinned}

    def to_dict(self) -> dict[str, Any]:
        return {name: self[name] for name in FIELDS}

    def updated(self, changes: "Strategy | Mapping[str, Any] | None") -> Self:
        copy = type(self)(changes)
        vars(copy)["_pinned"] = self._pinned | copy._pinned
        return copy

    def __getitem__(self, name: str) -> Any:
        name = _known(name)
        if name == "pipeline.virtual_stages" and name not in self._pinned:
            return SCHEDULES[self["pipeline.schedule"]][1][0]  # The fewest that it can run.
        value = self._pinned.get(name, FIELDS[name].default)
        return value.copy() if isinstance(value, list | dict) else value

    def __setitem__(self, name: str, value: Any) -> None:
        self._pinned.update(_checked({name: value}))

    def __eq__(self, other: object) -> bool:
        """Equal strategies run alike, whichever of their defaults are pinned."""
        return isinstance(other, Strategy) and self.to_dict() == other.to_dict()

    def __repr__(self) -> str:
        return f"Strategy({self.pinned()})"

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self.pinned(),)

    if not TYPE_CHECKING:

        def __getattr__(self, name: str) -> Any:
            if name not in _prefixes():
                return self[name]
            return vars(self).setdefault(name, Category(self, name))

        __setattr__ = __setitem__


class _UnknownName(PlanError, AttributeError):
    """Also an AttributeError, which `hasattr`, `copy` and `pickle` rely on."""


def _prefixes() -> list[str]:
    return list(dict.fromkeys(name.partition(".")[0] for name in FIELDS))


def _known(name: str) -> str:
    if name in FIELDS:
        return name
    if known := {canonical(known): known for known in FIELDS}.get(canonical(name)):
        return known
    prefix, _, leaf = canonical(name).partition(".")
    if near := [known for known in FIELDS if known.startswith(f"{prefix}.")]:
        hint = did_you_mean(leaf, [known.partition(".")[2] for known in near])
        raise _UnknownName(f"unknown strategy field {name!r}.{hint} There are {', '.join(near)}.")
    same_leaf = [known for known in FIELDS if known.endswith(f".{leaf or prefix}")]
    hint = f" Did you mean {same_leaf[0]!r}?" if same_leaf else did_you_mean(prefix, _prefixes())
    raise _UnknownName(
        f"unknown strategy category in {name!r}.{hint} There are {', '.join(_prefixes())}."
    )


def _assignment(text: str) -> tuple[str, Any]:
    name, equals, value = (part.strip() for part in text.partition("="))
    if not (name and equals and value):
        raise PlanError(f"cannot read the setting {text!r}. Write it like sharding.stage=1.")
    if value[0] in "[{":
        return name, parse(value.replace(":", ": "), "YAML", name)
    return name, value.strip("'\"")


def _flatten(settings: Mapping[str, Any]) -> Iterator[tuple[str, Any]]:
    for key, value in settings.items():
        name = str(key).strip()
        if "." not in name and isinstance(value, Mapping):
            yield from ((f"{name}.{leaf}", item) for leaf, item in value.items())
        elif value is not None or name not in _prefixes():  # YAML's reading of an empty section.
            yield name, value


def _checked(settings: Mapping[str, Any] | None) -> dict[str, Any]:
    if not isinstance(settings, Mapping | None):
        raise PlanError(
            f'a strategy is a Strategy or a dict such as {{"sharding.stage": 1}}, '
            f"not {settings!r}. Strategy.from_file reads a file."
        )
    checked: dict[str, Any] = {}
    for given, value in _flatten(settings or {}):
        name = _known(given)
        value = FIELDS[name].check(name, value)
        if checked.setdefault(name, value) != value:
            raise PlanError(f"{name} is given twice, with different values. Keep one.")
    return checked
