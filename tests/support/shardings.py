"""Runs every op of a function under every way that its rule allows it to be split.

Ranks are taken in turn in this process, in fp64. Splits that communicate inside the op are left
to tests on real ranks.
"""

import itertools

import torch
from torch import nn

from autopar.frontend.capture import capture
from autopar.ir.graph import Value, ancestors, leaves, map_leaves
from autopar.ir.placement import PARTIAL, Place, window
from autopar.ir.sharding.dist_attr import op_attr
from autopar.ir.sizes import evaluate
from autopar.runtime.lower import local as local_ops

CPU = torch.device("cpu")


class _Operands(nn.Module):
    """Makes the float operands differentiable, while their sizes may still be symbolic."""

    def __init__(self):
        super().__init__()
        self.one = nn.Parameter(torch.ones((), dtype=torch.float64))

    def forward(self, tensors):
        return [x * self.one if x.is_floating_point() else x for x in tensors]


def captured(fn, tensors):
    return capture(_Operands(), lambda model, batch: fn(*model(batch)), tensors, mode="predict")


def nodes_of(graph):
    values = (value for output in graph.outputs for value in ancestors(output))
    return list(dict.fromkeys(value.node for value in values if value.node))


def _tensors(result):
    return [leaf for leaf in leaves(result) if isinstance(leaf, torch.Tensor)]


def _run(op, inputs, place):
    node, remaining = op.node, iter(inputs)
    args, kwargs = map_leaves(
        (list(node.args), node.kwargs),
        lambda x: next(remaining) if isinstance(x, Value) else local_ops.bound(x, place, CPU),
    )
    if op.options and (at := node.rule.rule.shape_arg) is not None:
        args[at] = local_ops.local_shape_arg(op, place)
    if own := local_ops.own_lowering(op):
        return _tensors(own(local_ops.part_of(op, place), *args, **kwargs))
    return _tensors(node.op(*args, **kwargs))


def _leaf(tensor, differentiable):
    return tensor.detach().clone().requires_grad_(differentiable)


def _gradients(outputs, inputs, cotangents):
    pairs = [(out, given) for out, given in zip(outputs, cotangents) if out.requires_grad]
    if pairs:
        torch.autograd.backward(*zip(*pairs))
    return [x.grad for x in inputs]


def _cotangents(outputs):
    return [torch.randn_like(x) if x.requires_grad else torch.zeros_like(x) for x in outputs]


def _share(whole, value, layout, place):
    """What one rank holds. Parts of a sum are unequal, and are not multiples of the sum."""
    for axis, placement in layout:
        if placement is PARTIAL:
            at, ranks = place.coordinates[axis], place.degrees[axis]
            noise = torch.arange(whole.numel()).reshape(whole.shape) % 3 + 1
            whole = noise.to(whole.dtype) if at else (whole - noise * (ranks - 1)).to(whole.dtype)
    return window(value.shape, layout, place).take(whole)


def _assert_joins_to(whole, parts, value, layout, places, what):
    """Each set of ranks that holds one copy must add up to the whole."""
    copies = {}
    for part, place in zip(parts, places):
        assert part is not None, f"{what} is missing on {place.coordinates}"
        view = window(value.shape, layout, place)
        assert tuple(part.shape) == view.local_shape, f"{what} on {place.coordinates}"
        spread = torch.zeros(whole.shape, dtype=part.dtype)
        view.put(spread, part.detach())
        copy = tuple(at for axis, at in place.coordinates.items() if axis not in dict(layout))
        copies[copy] = copies[copy] + spread if copy in copies else spread
    for joined in copies.values():
        torch.testing.assert_close(joined, whole.detach(), msg=lambda text: f"{what}: {text}")


def _options(node):
    rule, found = node.rule, []
    for whole in rule.whole_options():
        if whole.factor in rule.rule.own:
            found += [] if rule.rule.exchanges else [whole]
            continue
        size = whole.size if isinstance(whole.size, int) else 1
        divisors = [n for n in range(2, size) if size % n == 0][:1]
        found += [whole, *(rule.option(whole.factor, 1, n) for n in divisors)]
        found += [rule.option(whole.factor, n, size // n) for n in divisors]
    return found + rule.partial_options


def _splits(node, env):
    """Each option on two and three ranks and with an empty shard, and pairs on two axes."""
    options = _options(node)
    for option in options:
        size = evaluate(option.size, env)
        for degree in sorted({2, 3, size + 1 if size < 13 else 2}):
            yield {"tp": option}, {"tp": degree}
    plain = [o for o in options if o.passes_partial or o is node.rule.option(o.factor)]
    for first, second in itertools.combinations_with_replacement(plain, 2):
        if first.coexists(second):
            yield {"dp": first, "tp": second}, {"dp": 2, "tp": 2}


def _check_node(node, wholes, env):
    differentiable = [x.requires_grad for x in wholes]
    inputs = list(map(_leaf, wholes, differentiable))
    outputs = _run(op_attr(node, {}, {}), inputs, Place(env, {}, {}))
    cotangents = _cotangents(outputs)
    gradients = _gradients(outputs, inputs, cotangents)
    for chosen, degrees in _splits(node, env):
        op, what = op_attr(node, chosen, {}), f"{node} under {chosen} on {degrees}"
        ranks = itertools.product(*map(range, degrees.values()))
        places = [Place(env, degrees, dict(zip(degrees, rank))) for rank in ranks]
        results, returned = [], []
        for place in places:
            shares = map(_share, wholes, node.inputs, op.inputs, itertools.repeat(place))
            local = list(map(_leaf, shares, differentiable))
            results.append(_run(op, local, place))
            given = map(_share, cotangents, node.outputs, op.output_grads, itertools.repeat(place))
            returned.append(_gradients(results[-1], local, list(given)))
        for whole, parts, value, layout in zip(outputs, zip(*results), node.outputs, op.outputs):
            if node.random:
                expected = [window(value.shape, layout, place).local_shape for place in places]
                assert [part.shape for part in parts] == expected, what
            else:
                _assert_joins_to(whole, parts, value, layout, places, f"the result of {what}")
        for whole, parts, value, layout in zip(
            gradients, zip(*returned), node.inputs, op.input_grads
        ):
            if whole is not None and not node.random:
                _assert_joins_to(whole, parts, value, layout, places, f"a gradient of {what}")


def _interpret(graph, tensors):
    known = {value: tensors[int(value.name)] for value in graph.inputs}
    known |= {v: torch.ones((), dtype=v.dtype) for v in graph.parameters.values()}
    for node in nodes_of(graph):
        inputs = [known.setdefault(value, value.tensor) for value in node.inputs]
        outputs = _run(op_attr(node, {}, {}), inputs, Place(graph.example, {}, {}))
        for value, output in zip(node.outputs, outputs, strict=True):
            shape = [evaluate(size, graph.example) for size in value.shape]
            assert (list(output.shape), output.dtype) == (shape, value.dtype), node
        known.update(zip(node.outputs, outputs))
    return known


def assert_every_sharding_matches(fn, *tensors, graph=None):
    """The captured `fn` equals the eager one, and each of its ops does under each split."""
    torch.manual_seed(0)
    graph = graph or captured(fn, tensors)
    ours, theirs = ([_leaf(x, x.is_floating_point()) for x in tensors] for _ in range(2))
    known, nodes = _interpret(graph, ours), nodes_of(graph)
    for node in nodes:
        assert node.rule.known, f"{node} has no rule"
        _check_node(node, [known[value] for value in node.inputs], graph.example)
    results, expected = (
        [known[v] for v in graph.outputs],
        _tensors(fn(*[x * 1 if x.is_floating_point() else x for x in theirs])),
    )
    assert [(x.shape, x.dtype) for x in results] == [(x.shape, x.dtype) for x in expected]
    if not any(node.random for node in nodes):
        torch.testing.assert_close(results, expected)
        cotangents = _cotangents(expected)
        torch.testing.assert_close(
            _gradients(results, ours, cotangents), _gradients(expected, theirs, cotangents)
        )
