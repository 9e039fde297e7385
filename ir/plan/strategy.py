"""The Strategy: which passes run and how. A field that is not set is the search's to choose."""

from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar, Generic, Self, TypeVar

from autopar.errors import PlanError, did_you_mean
from autopar.ir.plan import strategy_values as values
from autopar.ir.plan.schedules import SCHEDULE_NAMES
from autopar.ir.plan.strategy_files import parse_assignment, read_settings
from autopar.ir.plan.strategy_values import SplitPoint

__all__ = [
    "FIELDS",
    "SCHEDULE_NAMES",
    "Amp",
    "Compile",
    "DpOptimization",
    "GradientMerge",
    "MpOptimization",
    "Pipeline",
    "Recompute",
    "Sharding",
    "SplitPoint",
    "Strategy",
]

T = TypeVar("T")
C = TypeVar("C", bound="Category")

_ALIASES = {"dp_optimization.overlap_comm_cacl": "dp_optimization.overlap_comm_calc"}


class Field(Generic[T]):
    def __init__(self, default: T, kind: values.Kind) -> None:
        self.default = default
        self.kind = kind

    def __set_name__(self, owner: type["Category"], name: str) -> None:
        self.name = f"{owner.prefix}.{name}"
        FIELDS[self.name] = self

    def __get__(self, category: "Category", owner: type | None = None) -> T:
        value: T = category._strategy[self.name]
        return value

    def __set__(self, category: "Category", value: T) -> None:
        category._strategy[self.name] = value

    def check(self, value: Any) -> Any:
        if self.default is None and values.is_none(value):
            return None
        try:
            return self.kind.read(value)
        except (ValueError, TypeError, OverflowError):
            raise PlanError(f"{self.name} cannot be {value!r}.{self.kind.advice(value)}") from None


FIELDS: dict[str, Field[Any]] = {}


class Category:
    """A view of the fields of one Strategy that share a prefix."""

    prefix: ClassVar[str]
    _strategy: "Strategy"

    def __init__(self, strategy: "Strategy | None" = None) -> None:
        self.__dict__["_strategy"] = strategy or Strategy()

    def __repr__(self) -> str:
        fields = ", ".join(f"{name}={value!r}" for name, value in self.to_dict().items())
        return f"{type(self).__name__}({fields})"

    def __eq__(self, other: object) -> bool:
        return isinstance(other, type(self)) and self.to_dict() == other.to_dict()

    def to_dict(self) -> dict[str, Any]:
        names = [name for name in FIELDS if name.startswith(f"{self.prefix}.")]
        return {name.partition(".")[2]: self._strategy[name] for name in names}

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self._strategy,)

    if not TYPE_CHECKING:  # Hidden from type checkers, so that they still catch misspellings.

        def __getattr__(self, name: str) -> Any:
            return self._strategy[f"{self.prefix}.{name}"]

        def __setattr__(self, name: str, value: Any) -> None:
            self._strategy[f"{self.prefix}.{name}"] = value


class Amp(Category):
    prefix = "amp"
    dtype = Field[str | None](None, values.Choice(["fp32", "bf16", "fp16"], values.DTYPE_ALIASES))
    level = Field("O1", values.Choice(["O1", "O2"]))
    master_grad = Field(True, values.FLAG)
    init_loss_scaling = Field[float](65536, values.POSITIVE)


class Recompute(Category):
    prefix = "recompute"
    mode = Field("none", values.Choice(["none", "selective", "full"], {"false": "none"}))
    layers = Field[int | list[int] | None](None, values.LAYERS)


class Sharding(Category):
    prefix = "sharding"
    stage = Field(0, values.Choice([0, 1, 2, 3]))
    degree = Field[int | None](None, values.COUNT)


class GradientMerge(Category):
    prefix = "gradient_merge"
    micro_batches = Field(1, values.COUNT)


class Pipeline(Category):
    prefix = "pipeline"
    schedule = Field("1f1b", values.Choice(SCHEDULE_NAMES))
    virtual_stages = Field(1, values.COUNT)
    split_spec = Field[str | Mapping[str, str] | None](None, values.SPLIT_SPEC)


class DpOptimization(Category):
    prefix = "dp_optimization"
    fuse_all_reduce_ops = Field(True, values.FLAG)
    fuse_grad_size_in_MB = Field[float](32, values.POSITIVE)
    overlap_comm_calc = Field(True, values.FLAG)


class MpOptimization(Category):
    prefix = "mp_optimization"
    allreduce_matmul_grad_overlapping = Field(False, values.FLAG)
    sequence_parallel = Field(False, values.FLAG)


class Compile(Category):
    prefix = "compile"
    enable = Field(False, values.FLAG)


_CATEGORIES = list(dict.fromkeys(name.partition(".")[0] for name in FIELDS))


class _Section(Generic[C]):
    def __init__(self, kind: type[C]) -> None:
        self.kind = kind

    def __get__(self, strategy: "Strategy", owner: type | None = None) -> C:
        return self.kind(strategy)


class Strategy:
    """Settings by category (`s.sharding.stage`) or by dotted name (`s["sharding.stage"]`)."""

    amp = _Section(Amp)
    recompute = _Section(Recompute)
    sharding = _Section(Sharding)
    gradient_merge = _Section(GradientMerge)
    pipeline = _Section(Pipeline)
    dp_optimization = _Section(DpOptimization)
    mp_optimization = _Section(MpOptimization)
    compile = _Section(Compile)
    _pinned: dict[str, Any]

    def __init__(self, settings: "Strategy | Mapping[str, Any] | None" = None) -> None:
        pinned = settings.pinned() if isinstance(settings, Strategy) else _checked(settings)
        self.__dict__["_pinned"] = pinned

    @classmethod
    def of(cls, settings: "Strategy | Mapping[str, Any] | None") -> Self:
        """A Strategy of the caller's own, from another or from a dotted or nested dict."""
        return cls(settings)

    @classmethod
    def from_file(cls, path: str | Path) -> Self:
        settings = read_settings(path)
        try:
            for name, value in _flatten(settings):
                if value is None and _field(name).default is not None:
                    raise PlanError(f"{name} has no value. Give one, or leave the field out.")
            return cls(settings)
        except PlanError as error:
            raise PlanError(f"{path}: {error}") from None

    @classmethod
    def from_assignments(cls, assignments: Iterable[str] | None) -> Self:
        """From texts such as `sharding.stage=1`; the last one for a field counts."""
        return cls(dict(map(parse_assignment, assignments or ())))

    def pinned(self) -> dict[str, Any]:
        return {name: self[name] for name in FIELDS if name in self._pinned}

    def to_dict(self) -> dict[str, Any]:
        return {name: self[name] for name in FIELDS}

    def updated(self, changes: "Strategy | Mapping[str, Any] | None") -> Self:
        copy = type(self)(changes)
        copy.__dict__["_pinned"] = self._pinned | copy._pinned
        return copy

    def __getitem__(self, name: str) -> Any:
        field = FIELDS.get(name) or _field(name)
        value = self._pinned.get(field.name, field.default)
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
            return self[name]

        def __setattr__(self, name: str, value: Any) -> None:
            self[name] = value


class _UnknownName(PlanError, AttributeError):
    """Also an AttributeError, which `hasattr`, `copy` and `pickle` rely on."""


def _field(name: str) -> Field[Any]:
    spelt = name.strip().lower().replace("-", "_")
    spelt = _ALIASES.get(spelt, spelt)
    for known, field in FIELDS.items():
        if known.lower() == spelt:
            return field
    category, _, leaf = spelt.partition(".")
    if category in _CATEGORIES:
        near = [known for known in FIELDS if known.startswith(f"{category}.")]
        hint = did_you_mean(leaf, [known.partition(".")[2] for known in near])
        raise _UnknownName(f"unknown strategy field {name!r}.{hint} There are {', '.join(near)}.")
    same_leaf = [known for known in FIELDS if known.endswith(f".{leaf or category}")]
    hint = f" Did you mean {same_leaf[0]!r}?" if same_leaf else did_you_mean(category, _CATEGORIES)
    raise _UnknownName(
        f"unknown strategy category in {name!r}.{hint} There are {', '.join(_CATEGORIES)}."
    )


def _flatten(settings: Mapping[str, Any]) -> Iterator[tuple[str, Any]]:
    for key, value in settings.items():
        name = str(key).strip()
        if isinstance(value, Category):
            pinned = value._strategy.pinned().items()
            value = {k.partition(".")[2]: v for k, v in pinned if k.startswith(f"{value.prefix}.")}
        if "." not in name and isinstance(value, Mapping):
            yield from ((f"{name}.{leaf}", item) for leaf, item in value.items())
        elif not (name in _CATEGORIES and value is None):  # YAML's reading of an empty section.
            yield name, value


def _checked(settings: Mapping[str, Any] | None) -> dict[str, Any]:
    if settings is None:
        return {}
    if not isinstance(settings, Mapping):
        raise PlanError(
            f'a strategy is a Strategy or a dict such as {{"sharding.stage": 1}}, '
            f"not {settings!r}. Strategy.from_file reads a file."
        )
    checked: dict[str, Any] = {}
    for name, given in _flatten(settings):
        field = FIELDS.get(name) or _field(name)
        value = field.check(given)
        if checked.setdefault(field.name, value) != value:
            raise PlanError(f"{field.name} is given twice, with different values. Keep one.")
    return checked
