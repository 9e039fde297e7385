"""Whatever a capture read is guarded, wherever it lives, or it is refused by its line."""

import argparse
import array
import collections
import contextvars
import copy
import ctypes
import dataclasses
import datetime
import functools
import importlib
import io
import itertools
import logging
import operator
import os
import pathlib
import queue
import random
import sqlite3
import sys
import threading
import time
import types
import warnings
import weakref
from time import perf_counter

import numpy as np
import pytest
import torch
from torch import nn
from torch.utils.flop_counter import FlopCounterMode

from autopar.errors import CaptureError
from autopar.frontend.capture import capture
from autopar.frontend.guards import python_state
from autopar.frontend.guards.python_state import version_reader
from autopar.ir.batch import flatten_batch

X = torch.ones(4, 3)
HIDERS = {}


def hider(function):
    """It makes a place for a value, and returns a function to get it and one to set it."""
    HIDERS[function.__name__] = function
    return function


def in_item(container, key):
    return lambda: container[key], functools.partial(operator.setitem, container, key)


def in_field(owner, name, get):
    setattr(owner, name, None)
    return get, functools.partial(setattr, owner, name)


def library(source):
    """A module whose code lies, as far as anyone can tell, among the installed packages."""
    module = types.ModuleType("installed")
    module.__file__ = str(pathlib.Path(np.__file__).parents[1] / "installed.py")
    exec(compile(source, module.__file__, "exec"), vars(module))
    return module


@hider
def a_long_list():
    return in_item([0.0] * 300, 299)


@hider
def a_dict():
    return in_item({"other": 1, "key": None}, "key")


@hider
def an_ordered_dict():
    return in_item(collections.OrderedDict(key=None), "key")


@hider
def a_chain_map():
    return in_item(collections.ChainMap({}, {"key": None}), "key")


@hider
def a_deque():
    return in_item(collections.deque([None, None]), 1)


@hider
def an_array_of_objects():
    return in_item(np.empty(2, object), 1)


@hider
def a_mapping_proxy():
    table = {"key": None}
    proxy = types.MappingProxyType(table)
    return lambda: proxy["key"], in_item(table, "key")[1]


@hider
def a_view_of_values():
    table = {"key": None}
    values = table.values()
    return lambda: next(iter(values)), in_item(table, "key")[1]


@hider
def a_bound_builtin():
    table = {"key": None}
    return functools.partial(table.get, "key"), in_item(table, "key")[1]


@hider
def a_namespace():
    held = types.SimpleNamespace()
    return in_field(held, "value", lambda: held.value)


@hider
def a_computed_name():
    held = argparse.Namespace()
    return in_field(held, "value2", lambda: getattr(held, f"value{1 + 1}"))


@hider
def an_attrgetter():
    held = argparse.Namespace()
    return in_field(held, "value", functools.partial(operator.attrgetter("value"), held))


@hider
def all_fields():
    held = argparse.Namespace()
    return in_field(held, "value", lambda: vars(held)["value"])


@hider
def a_copy():
    held = argparse.Namespace()
    return in_field(held, "value", lambda: copy.copy(held).value)


@hider
def a_replaced_dict():
    held = argparse.Namespace(value=None)
    return lambda: held.value, lambda value: setattr(held, "__dict__", {"value": value})


@hider
def a_slot():
    held = dataclasses.make_dataclass("Slotted", ["value"], slots=True)(None)
    return in_field(held, "value", lambda: held.value)


@hider
def a_class_field():
    base = type("Base", (), {})
    held = type("Derived", (base,), {})()
    return in_field(base, "value", lambda: held.value)


@hider
def a_library_property():
    held = library("class Held:\n value = property(lambda self: self._value)").Held()
    return in_field(held, "_value", lambda: held.value)


@hider
def a_proxy():
    source = "class Held:\n def __call__(self): return object.__getattribute__(self, 'value')"
    held = library(source).Held()
    return in_field(held, "value", held)


@hider
def a_library_global():
    module = library("def get(): return VALUE")
    return in_field(module, "VALUE", module.get)


@hider
def a_global_by_name():
    module = library("def get(): return globals()['VALUE']")
    return in_field(module, "VALUE", module.get)


@hider
def a_module_field():
    module = library("")
    return in_field(module, "VALUE", lambda: module.VALUE)


@hider
def a_closure():
    source = "def make():\n def put(new):\n  nonlocal v\n  v = new\n v = 0\n return lambda: v, put"
    return library(source).make()


@hider
def a_default():
    get = library("def get(value=None): return value").get
    return get, lambda value: setattr(get, "__defaults__", (value,))


@hider
def a_function_field():
    def get():
        return get.value

    return in_field(get, "value", get)


@hider
def a_torch_module():
    held = nn.Sequential(nn.Identity())
    return lambda: held[0].box[0], lambda value: setattr(held[0], "box", [value])


@hider
def an_optimizer():
    optimizer = torch.optim.SGD([nn.Parameter(torch.ones(1))])
    return lambda: optimizer.param_groups[0]["extra"], in_item(optimizer.param_groups[0], "extra")[
        1
    ]


@hider
def a_tensor_field():
    held = torch.ones(1)
    return in_field(held, "value", lambda: held.value)


@hider
def a_thread_local():
    held = threading.local()
    return in_field(held, "value", lambda: held.value)


@hider
def a_context_variable():
    variable = contextvars.ContextVar("variable")
    return variable.get, variable.set


@hider
def a_weak_reference():
    held = argparse.Namespace()
    reference = weakref.ref(held)
    return in_field(held, "value", lambda: reference().value)


@hider
def a_weak_proxy():
    held = argparse.Namespace()
    proxy = weakref.proxy(held)
    return in_field(held, "value", lambda: proxy.value)


@hider
def a_queue():
    held = queue.Queue()
    held.put(None)
    return lambda: held.queue[0], lambda value: (held.get(), held.put(value))


@hider
def a_cached_object():
    settings = functools.lru_cache(4)(lambda: argparse.Namespace())
    return lambda: settings().value, lambda value: setattr(settings(), "value", value)


@hider
def a_cleared_cache():
    box = [None]
    get = functools.cache(lambda: box[0])
    return get, lambda value: (box.insert(0, value), get.cache_clear(), get())


@hider
def a_decorated_function():
    box = [None]
    return torch.no_grad()(lambda: box[0]), in_item(box, 0)[1]


def numbers_in(folder):
    """Hiders of numbers only, to end a chain with."""
    path, text, cell = folder / "number", io.StringIO(), ctypes.c_double()
    tensor, logger = torch.zeros(2), logging.Logger("own")
    parent, child = logging.getLogger("hiding"), logging.getLogger("hiding.child")
    return {
        "a long array": in_item(np.zeros(5000), 4000),
        "a typed array": in_item(array.array("d", [0.0]), 0),
        "bytes": (lambda b: (lambda: b[0], lambda n: operator.setitem(b, 0, int(n))))(bytearray(1)),
        "a C double": (lambda: cell.value, functools.partial(setattr, cell, "value")),
        "a text": (lambda: float(text.getvalue()), lambda n: (text.seek(0), text.write(str(n)))),
        "a file": (lambda: float(path.read_text()), lambda n: path.write_text(str(n))),
        "a file's size": (lambda: os.path.getsize(path), lambda n: path.write_text("x" * int(n))),
        "a folder": (
            lambda: max(float(name[1:]) for name in os.listdir(folder) if name[0] == "_"),
            lambda n: ([p.unlink() for p in folder.glob("_*")], (folder / f"_{n}").touch()),
        ),
        "a variable": (
            lambda: float(os.getenv("HIDDEN_NUMBER")),
            lambda n: os.environ.update(HIDDEN_NUMBER=str(n)),
        ),
        "all variables": (
            lambda: float(dict(os.environ)["HIDDEN_NUMBER"]),
            lambda n: os.environ.update(HIDDEN_NUMBER=str(n)),
        ),
        "a tensor's memory": in_item(tensor.numpy(), 0),
        "a field of sys": (lambda: sys.hidden_number, in_item(vars(sys), "hidden_number")[1]),
        "a logger": (lambda: logger.level, lambda n: logger.setLevel(int(n))),
        "a log level": (child.getEffectiveLevel, lambda n: parent.setLevel(int(n))),
        "torch's seed": (torch.initial_seed, lambda n: torch.manual_seed(int(n))),
    }


def captured(get):
    return capture(nn.Linear(3, 3), lambda model, x: model(x).sum() * float(get()), X)


def serves(graph):
    return graph.signature.bind(*flatten_batch(X)) is not None


def assert_followed(get, put):
    put(2.0)
    graph = captured(get)
    assert [node.args[1] for node in graph.nodes() if node.op_name.startswith("mul")] == [2.0]
    assert serves(graph)
    put(3.0)
    assert get() == 3.0 and not serves(graph)


@pytest.fixture(autouse=True)
def _variable_is_removed_afterwards(monkeypatch):
    monkeypatch.setenv("HIDDEN_NUMBER", "0")
    monkeypatch.setattr(sys, "hidden_number", 0, raising=False)


@pytest.mark.parametrize("name", HIDERS)
def test_a_change_in_an_object_is_seen(name):
    assert_followed(*HIDERS[name]())


@pytest.mark.parametrize("name", numbers_in(pathlib.Path()))
def test_a_change_in_memory_or_outside_is_seen(name, tmp_path):
    assert_followed(*numbers_in(tmp_path)[name])


def through(get_getter):
    return lambda: get_getter()()


@pytest.mark.parametrize("seed", range(60))
def test_a_number_behind_a_random_chain_is_followed(seed, tmp_path):
    chance = random.Random(seed)
    # A function that a class holds would become a method.
    links = [make for make in HIDERS.values() if make is not a_class_field]
    ends = [*(make() for make in HIDERS.values()), *numbers_in(tmp_path).values()]
    get, put = chance.choice(ends)
    alive = []  # Out of the loss's reach, for the targets of weak references.
    for make in chance.choices(links, k=chance.randint(2, 6)):
        outer_get, outer_put = make()
        outer_put(get)
        alive.append(outer_put)
        get = through(outer_get)
    assert_followed(get, put)


@pytest.mark.parametrize(
    "source",
    [
        "import hidden_settings; return hidden_settings.VALUE",
        "from hidden_settings import VALUE; return VALUE",
        "import importlib; return importlib.import_module('hidden_settings').VALUE",
    ],
)
@pytest.mark.parametrize("is_imported", [False, True])
def test_a_module_that_the_pass_imports_is_guarded(source, is_imported, tmp_path, monkeypatch):
    (tmp_path / "hidden_settings.py").write_text("VALUE = 2.0")
    monkeypatch.syspath_prepend(tmp_path)
    if is_imported:
        importlib.import_module("hidden_settings")
    graph = captured(library(f"def get(): {source}").get)
    assert serves(graph)
    sys.modules.pop("hidden_settings").VALUE = 3.0
    assert not serves(graph)


def test_a_field_of_a_weight_is_seen_and_guarded():
    model = nn.Linear(3, 3)
    model.weight.gain = 2.0
    graph = capture(model, lambda m, x: m(x).sum() * getattr(m.weight, "gain", 1.0), X)
    assert list(graph.nodes())[-1].args[1] == 2.0 and serves(graph)
    model.weight.gain = 3.0
    assert not serves(graph)


def test_a_class_of_the_batch_is_guarded():
    @dataclasses.dataclass
    class Rows:
        x: torch.Tensor
        gain = 2.0

    signature = capture(nn.Linear(3, 3), lambda m, b: m(b.x).sum() * b.gain, Rows(X)).signature
    assert signature.bind(*flatten_batch(Rows(X)))
    Rows.gain = 3.0
    assert signature.bind(*flatten_batch(Rows(X))) is None


def test_a_hook_for_all_modules_is_seen():
    graph = captured(lambda: 1)
    with nn.modules.module.register_module_forward_hook(lambda module, args, y: y * 2):
        assert not serves(graph)
    assert serves(graph)


def test_what_was_not_read_may_change():
    trainer = library("class Trainer:\n def weight(self): return self.beta").Trainer()
    trainer.beta, trainer.steps, trainer.history = 2.0, 0, []
    graph = captured(trainer.weight)
    trainer.steps, trainer.beta, trainer.new = 1, float("2"), None
    trainer.history.append(1)
    os.environ["HIDDEN_NUMBER"] = "1"
    assert serves(graph)


def test_a_loader_may_draw_from_a_generator_that_the_pass_only_names():
    graph = captured(lambda augment=False, draw=np.random.rand: random.random() if augment else 1)
    random.random(), np.random.rand()
    assert serves(graph)


def from_a_database(connection=sqlite3.connect(":memory:")):  # noqa: B008
    return connection.execute("select 2").fetchone()[0]


def from_a_large_array(table=np.zeros(65 << 20, np.uint8)):  # noqa: B008
    return table[0]


REFUSED = {
    "time": (lambda: time.time(), r"the clock[\s\S]*test_python_state.py:\d+: .*time\.time"),
    "an imported clock": (lambda: perf_counter(), r"the clock[\s\S]*perf_counter\(\)"),
    "a bound clock": (functools.partial(time.time), "the clock"),
    "a date": (lambda: datetime.datetime.now().hour, r"the clock[\s\S]*now\(\)"),
    "a library's clock": (library("import time\ndef get(): return time.time()").get, "the clock"),
    "entropy": (lambda: random.SystemRandom().random(), r"operating system[\s\S]*SystemRandom"),
    "a stream": (lambda: open("/dev/zero", "rb").close() or 1, "/dev/zero"),
    "a thread": (lambda: threading.Thread(target=int).start() or 1, "from another thread"),
    "a database": (from_a_database, r"connection[\s\S]*select 2"),
    "a large array": (from_a_large_array, "table, which is too large"),
    "a library's counter": (
        library("n = 0\ndef get():\n global n\n n += 1\n return n").get,
        "each forward pass changes n",
    ),
    "a cycle": (functools.partial(next, itertools.cycle([1, 2, 3])), "each forward pass changes"),
    "a generator": (functools.partial(next, (n for n in range(9))), "each forward pass changes"),
}


@pytest.mark.parametrize("name", REFUSED)
def test_what_no_guard_can_follow_is_refused(name):
    get, message = REFUSED[name]
    with pytest.raises(CaptureError, match=message):
        captured(get)


def test_a_file_that_was_opened_before_is_refused(tmp_path):
    (tmp_path / "number").write_text("2")
    with open(tmp_path / "number") as file, pytest.raises(CaptureError, match=r"file\.read\(\)"):
        captured(lambda: file.seek(0) + float(file.read()))


CHATTY = """
import functools, logging, time, warnings
warned, started = set(), None

@functools.lru_cache
def width(name): return len(name)

def stamp(message): print(time.time(), message)

def get():
    global started
    import colorsys
    started = started or time.time()
    if "once" not in warned:
        warned.add("once")
        warnings.warn("once")
    logging.getLogger("chatty").warning("at %s", width("ab"))
    stamp("here")
    return width("ab")
"""


def test_logs_caches_and_first_calls_are_no_obstacle():
    module = library(CHATTY)
    with warnings.catch_warnings(action="ignore"):
        graph = captured(module.get)
    module.width("other")
    logging.getLogger("chatty").warning("between steps")
    assert serves(graph) and serves(captured(module.get)) and serves(graph)


def test_a_cache_keeps_no_traced_tensor():
    table = functools.cache(lambda: torch.arange(3.0))
    for _ in range(2):
        assert serves(capture(nn.Linear(3, 3), lambda m, x: m(x + table()).sum(), X))
    assert table().tolist() == [0, 1, 2]


def test_capture_leaves_python_as_it_found_it():
    def profile(*event):
        pass

    before = open, os.stat, __import__
    sys.setprofile(profile)
    try:
        with pytest.raises(CaptureError):
            captured(lambda: torch.pi / 0)
        assert sys.getprofile() is profile
    finally:
        sys.setprofile(None)
    assert (open, os.stat, __import__) == before
    assert type(torch) is types.ModuleType and "__getattribute__" not in vars(nn.Linear)


def test_torchs_own_observers_change_nothing():
    graph = captured(lambda: 1)
    with FlopCounterMode(display=False):
        assert serves(graph) and serves(captured(lambda: 1))


@pytest.mark.parametrize("version", [None, lambda table: 0])
def test_guards_hold_where_torch_cannot_tell_that_a_dict_has_changed(version, monkeypatch):
    monkeypatch.setattr(torch._C._dynamo.guards, "dict_version", version)
    monkeypatch.setattr(python_state, "version_reader", functools.cache(version_reader.__wrapped__))
    table, state = {"gain": 1}, python_state.PythonState()
    state.guard_items(table)
    assert state.freeze().unchanged()
    table["gain"] = 2
    assert not state.unchanged()
