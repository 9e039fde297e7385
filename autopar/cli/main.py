"""The `autopar` command. Each subcommand is a module with `configure` and `execute`."""

import argparse
import contextlib
import gc
import importlib
import json
import os
import sys
import traceback
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from autopar import __version__
from autopar.errors import AutoparError

COMMANDS = {
    "tune": "search for the fastest plan that fits",
    "size": "the fewest GPUs that a job needs, and its days and cost on more",
    "inspect": "show the Pareto front, or one plan in detail",
    "run": "train with a plan",
    "verify": "run a plan beside one device and compare",
    "dry-run": "one step of each stage on fake tensors",
    "predict": "score a hand-written layout",
    "calibrate": "time matmuls and collectives on the devices at hand",
    "selftest": "check this machine with small jobs under every kind of plan",
    "perf": "check the health of a mesh's collectives",
    "cluster": "build and read cluster profiles",
}


@contextlib.contextmanager
def _stdout_to_stderr() -> Iterator[None]:
    """Keep standard output for the JSON document, whatever the model or a child prints."""
    sys.stdout.flush()
    saved = os.dup(1)
    os.dup2(2, 1)
    try:
        with contextlib.redirect_stdout(sys.stderr):
            yield
    finally:
        sys.stdout.flush()
        os.dup2(saved, 1)
        os.close(saved)


def _parse(argv: Sequence[str]) -> tuple[Any, argparse.Namespace]:
    top = argparse.ArgumentParser(
        prog="autopar",
        description="Plan and run parallel training of an unmodified PyTorch model.",
        epilog="example: autopar tune examples/gpt.py --devices 2",
    )
    top.add_argument("--version", action="version", version=f"autopar {__version__}")
    commands = top.add_subparsers(dest="command", required=True, metavar="COMMAND")
    top.set_defaults(start=Path())  # Where default paths start, should a model file leave it.
    module = None
    for name, summary in COMMANDS.items():
        parser = commands.add_parser(
            name, help=summary, formatter_class=argparse.RawDescriptionHelpFormatter
        )
        if argv and argv[0] == name:  # Import only the chosen command: some nodes lack optuna.
            module = importlib.import_module(f"autopar.cli.{name.replace('-', '_')}")
            parser.description = module.__doc__
            parser.add_argument("--json", action="store_true", help="print one JSON document")
            module.configure(parser)
    return module, top.parse_args(argv)


def main(argv: Sequence[str] | None = None) -> int:
    """A command's `execute` returns its JSON document; `"ok": false` in it means status 1."""
    # Commands import and build millions of long-lived objects, which need not be scanned often.
    gc.set_threshold(100_000, 20, 100)
    module, args = _parse(sys.argv[1:] if argv is None else argv)
    try:
        with _stdout_to_stderr() if args.json else contextlib.nullcontext():
            document = module.execute(args)
    except AutoparError as error:
        if os.environ.get("AUTOPAR_TRACEBACK") == "1":
            traceback.print_exc()
        print(f"error: {error}", file=sys.stderr)
        if args.json and os.environ.get("RANK", "0") == "0":
            print(json.dumps({"ok": False, "error": str(error)}))
        return error.exit_status
    except KeyboardInterrupt:
        print("interrupted", file=sys.stderr)
        return 130
    if document is None:  # Under torchrun only rank 0 reports.
        return 0
    if args.json:
        # JSON has no NaN or infinity, which a skipped or diverged step yields: they become null.
        finite = json.loads(json.dumps(document), parse_constant=lambda name: None)
        print(json.dumps(finite, indent=1))
    return 0 if document.get("ok", True) else 1


def tune_main() -> int:
    return main(["tune", *sys.argv[1:]])
