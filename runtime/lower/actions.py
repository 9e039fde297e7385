"""Pipeline schedules as tables of actions, which the executor runs and the simulator times.

Sends and receives are placed here, in the same way for all schedules.
"""

import functools
from collections.abc import Iterator

from autopar.ir.plan.schedules import Action, Schedule, Table

# Typical relative times. They decide where messages go, never whether a table is correct.
_TICKS = {"F": 1, "B": 2, "BX": 1, "BW": 1}


@functools.lru_cache(maxsize=16)
def action_table(schedule: Schedule, count: int) -> Table:
    """The schedule's order, with the messages between stages.

    Both ends of a message go where a run with typical times would finish making it. So all stages
    follow one global order of messages, and cannot deadlock even if each blocks until it is met.
    A send to a chunk on the same stage has no receive.
    """
    homes = schedule.homes
    rows: list[list[tuple[tuple[int, ...], Action]]] = [[] for _ in range(schedule.pp)]
    ends, clocks = [0], [0] * schedule.pp  # If actions start at once and messages take no time.
    for action, sender in in_dependency_order(schedule, count):
        kind, chunk, micro = action
        end = clocks[homes[chunk]] = max(clocks[homes[chunk]], ends[sender]) + _TICKS[kind]
        ends.append(end)
        rows[homes[chunk]].append(((end, -1), action))
        way, target = ("F", chunk + 1) if kind == "F" else ("B", chunk - 1)
        if kind != "BW" and 0 <= target < len(homes):
            # At one tick even links go before odd ones, so no transfer waits for a long chain.
            link = homes[min(chunk, target)]
            turn = (end, link % 2, link, target - chunk)
            rows[homes[chunk]].append((turn, Action(f"SEND_{way}", chunk, micro)))
            if homes[target] != homes[chunk]:
                rows[homes[target]].append((turn, Action(f"RECV_{way}", target, micro)))
    return tuple(tuple(action for _, action in sorted(row)) for row in rows)


def in_dependency_order(schedule: Schedule, count: int) -> Iterator[tuple[Action, int]]:
    """Each action after all that it waits for, with the number of the one whose message it needs.

    Numbers count from 1; 0 stands for no message.
    """
    order, homes, number = schedule.order(count), schedule.homes, 0
    numbers: dict[tuple[bool, int, int], int] = {}  # By whether it is a forward, chunk and micro.
    done, awake = [0] * schedule.pp, set(range(schedule.pp))
    while awake:
        stage = awake.pop()
        row = order[stage]
        while done[stage] < len(row):
            kind, chunk, micro = action = row[done[stage]]
            forward = kind == "F"
            step = 1 if forward else -1
            waits = kind != "BW" and 0 <= chunk - step < len(homes)
            sender = numbers.get((forward, chunk - step, micro)) if waits else 0
            if sender is None:
                break
            done[stage] += 1
            number += 1
            if kind != "BW":
                numbers[forward, chunk, micro] = number
                awake.add(homes[(chunk + step) % len(homes)])
            yield action, sender
    assert done == [len(row) for row in order], "the schedule's stages wait for each other"
