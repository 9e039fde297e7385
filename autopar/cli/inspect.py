"""Show a search's Pareto front, one plan in detail, two plans' differences, or why a layout lost.

It reads what autopar-tune wrote, and needs no model.

example: autopar inspect results/gpt
         autopar inspect results/gpt --plan 0 --trace step.json
         autopar inspect results/gpt --diff 0 2
         autopar inspect results/gpt --why tp=2 --set sharding.stage=1
"""

import argparse
import json
from pathlib import Path
from typing import TYPE_CHECKING, Any

from autopar.cli.terminal import say
from autopar.errors import AutoparError
from autopar.files import check_replaceable, write_atomically

if TYPE_CHECKING:
    from autopar.ir.plan.context import DistContext
    from autopar.planner.results.saved import SavedResults

_RESULTS_FILES = ("summary.json", "details.json", "rank_mapping.json")


def configure(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("path", metavar="DIR_OR_PKL", help="a results folder, or one plan's file")
    add("--plan", type=int, metavar="K", help="show plan K of the front")
    add("--ops", action="store_true", help="list a plan's dist attrs op by op")
    add("--trace", metavar="FILE", help="write a Chrome trace of the plan's simulated step")
    add("--export", metavar="FILE.json", help="write the plan as JSON, which loads as a plan too")
    add(
        "--diff",
        nargs="+",
        metavar="PLAN",
        help="compare the plan with another, or two others: numbers on the front, or files",
    )
    add("--why", metavar="MESH", help="why a layout such as dp=2,tp=4 lost or did not fit")
    add("--set", action="append", metavar="FIELD=VALUE", help="narrows --why; repeatable")


def execute(args: argparse.Namespace) -> dict[str, Any]:
    from autopar.cli import tables
    from autopar.planner.results.saved import SavedResults, load_plan

    _check_flags(args)
    path = _located(Path(args.path))
    results = SavedResults(path) if path.is_dir() else None
    if args.why is not None:
        return _why(_needed(results, "--why"), args)
    if args.plan is not None:
        path = _needed(results, "--plan").plan_path(args.plan)
    elif results and (args.diff or args.ops or args.trace or args.export):
        path = results.plan_path()
    elif results:
        if not args.json:
            tables.show_summary(results.summary, path)
        return results.summary
    if args.diff:
        return _diff(results, [str(path), *args.diff][-2:], args.json)
    plan = load_plan(path)
    if args.trace or args.export:
        return _write(plan, results or SavedResults.around(path), args)
    if not args.json:
        tables.show_plan(plan)
        tables.show_attrs(plan, args.ops)
    return _described(plan, path) | {"dist_context": plan.to_dict()}


def _located(path: Path) -> Path:
    """The results folder or the plan's file that `path` stands for."""
    if not path.exists():
        raise AutoparError(f"{path} does not exist. Give the folder that autopar-tune wrote.")
    if path.suffix == ".py":
        raise AutoparError(
            f"{path} is a model file, and inspect reads results. Give the folder that "
            f"autopar-tune wrote: by default {Path('results', path.stem)}."
        )
    if path.is_dir() and not (path / "summary.json").exists():
        inner = sorted(str(found.parent) for found in path.glob("*/summary.json"))
        if inner:
            raise AutoparError(
                f"{path} holds no summary.json. Give a folder in it: {', '.join(inner[:10])}."
            )
    return path.parent if path.name == "summary.json" else path


def _check_flags(args: argparse.Namespace) -> None:
    flags = ("why", "diff", "ops", "trace", "export")
    given = [f"--{flag}" for flag in flags if getattr(args, flag) not in (None, False)]
    if args.plan is not None and (args.why is not None or len(args.diff or ()) == 2):
        given.append("--plan")
    if len(given) > 1 and given != ["--trace", "--export"]:
        raise AutoparError(f"{' and '.join(given)} do not go together. Give one at a time.")
    if args.set and args.why is None:
        raise AutoparError("--set narrows --why. Give --why MESH too.")
    if len(args.diff or ()) > 2:
        raise AutoparError(f"--diff compares two plans, not {len(args.diff)}. Give one or two.")
    if args.trace and args.trace == args.export:
        raise AutoparError("--trace and --export name the same file. Give each its own.")
    for name in map(Path, filter(None, (args.trace, args.export))):
        kept = name.name in _RESULTS_FILES and name.exists()
        if kept or name.resolve() == Path(args.path).resolve():
            raise AutoparError(f"writing {name} would overwrite results. Choose another name.")
        if name.suffix != ".json":
            raise AutoparError(f"{name} would hold JSON. Give a name that ends in .json.")


def _needed(results: "SavedResults | None", flag: str) -> "SavedResults":
    if results is None:
        raise AutoparError(f"{flag} needs a whole search. Give the results folder, not one plan.")
    return results


def _described(plan: "DistContext", path: Path) -> dict[str, Any]:
    from autopar.planner.results.result import entry

    return entry(plan, str(path))


def _write(
    plan: "DistContext", results: "SavedResults | None", args: argparse.Namespace
) -> dict[str, Any]:
    from autopar.planner.report.phrases import describe
    from autopar.planner.report.trace import chrome_trace

    if args.trace:
        timeline = results.timeline(plan) if results else None
        if timeline is None:
            raise AutoparError(
                "only the plans on a search's front have a stored timeline. Give the results "
                "folder and --plan K, or run autopar-tune with this layout pinned."
            )
        trace = chrome_trace(timeline, describe(plan.mesh, plan.strategy))
        check_replaceable(args.trace, json.dumps(trace["otherData"]).encode())
        write_atomically(args.trace, json.dumps(trace))
        say(f"Wrote {args.trace}: open it in Perfetto or chrome://tracing.")
    if args.export:
        plan.check_replaceable(args.export)
        plan.save(args.export)
        say(f"Wrote {args.export}: it serves wherever the .pkl does.")
    return {"trace": args.trace, "export": args.export}


def _diff(results: "SavedResults | None", names: list[str], as_json: bool) -> dict[str, Any]:
    from autopar.cli.tables import show_diff
    from autopar.planner.report.diff import differences
    from autopar.planner.results.saved import load_plan

    paths = [
        _needed(results, f"--diff {name}").plan_path(int(name)) if name.isdecimal() else Path(name)
        for name in names
    ]
    first, second = map(load_plan, paths)
    document = {
        "a": _described(first, paths[0]),
        "b": _described(second, paths[1]),
        "identical": first.fingerprint == second.fingerprint,
        "differences": differences(first, second),
    }
    if not as_json:
        show_diff(document)
    return document


def _why(results: "SavedResults", args: argparse.Namespace) -> dict[str, Any]:
    from autopar import Strategy
    from autopar.cli.tables import show_why
    from autopar.ir.mesh import parse_degrees
    from autopar.planner.report.explain import explain

    degrees, settings = parse_degrees(args.why), Strategy.from_assignments(args.set).pinned()
    document = {
        "mesh": degrees,
        "strategy": settings,
        **explain(results.summary, results.details, degrees, settings),
        "winner": results.summary["best"],
    }
    if not args.json:
        show_why(document)
    return document
