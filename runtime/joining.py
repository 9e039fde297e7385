"""Puts a step's result together from the parts that micro-batches and ranks made of it."""

import torch
from torch import Tensor

from autopar.ir.graph import Value
from autopar.ir.placement import MICRO, PARTIAL, Shard, window
from autopar.ir.sizes import Env, concrete
from autopar.runtime.communication import Communicator
from autopar.runtime.moves import bind_steps, run_steps
from autopar.runtime.partition import joined_layout, result_layout
from autopar.runtime.program import Program
from autopar.runtime.reshard import reshard_steps


def join(
    program: Program,
    value: Value,
    role: str,
    parts: dict[int, Tensor],
    env: Env,
    links: Communicator,
    device: torch.device,
) -> Tensor:
    """`parts` are this rank's, by micro-batch. A loss stays this rank's share."""
    made = program.layouts[value][0]
    layout = dict(made)
    whole = torch.zeros(concrete(value.shape, env), dtype=value.dtype, device=device)
    in_time = layout.get(MICRO) if role != "update" else None
    if isinstance(in_time, Shard) and parts:
        for micro, part in parts.items():
            place = program.place(env, links.rank, micro)
            window(value.shape, result_layout(role, made), place).put(whole, part)
        rows = joined_layout(role, made)
        steps = bind_steps(reshard_steps(rows, ()), value, place, links)
        whole = run_steps(window(value.shape, rows, place).take(whole), steps).contiguous()
    elif parts:
        summed = in_time is PARTIAL
        whole = torch.stack([*parts.values()]).sum(0) if summed else parts[0].contiguous()
    if role == "loss":
        others = [axis for axis in program.attrs if axis != MICRO and axis not in layout]
        return torch.zeros_like(whole) if any(links.coordinates[a] for a in others) else whole
    links["pp"].broadcast(whole, program.owner(value))
    return whole
