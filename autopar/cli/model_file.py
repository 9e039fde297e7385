"""Reads the model that a command names."""

import argparse
from pathlib import Path
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from autopar.frontend.job import Job


def read_job(args: argparse.Namespace) -> "Job":
    """The file may change the working directory: the paths in `args` still mean what was typed."""
    from autopar.frontend.job import Job

    start = Path.cwd()
    job = Job.from_file(args.model, args.batch, args.seq)
    if Path.cwd() != start:
        args.start = start
        for flag in ("out", "cluster"):
            typed = getattr(args, flag, None)
            if typed and (flag == "out" or (start / typed).is_file()):  # Else a preset.
                setattr(args, flag, str(start / typed))
    return job
