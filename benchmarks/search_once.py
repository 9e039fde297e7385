"""One cold search, as JSON. A search uses only public names, so that any release can run it.

python benchmarks/search_once.py CONFIG DEVICES BATCH SEQUENCE [MEMORY]

CONFIG may be a model file, which has its own batch. With `any` for DEVICES, it runs `autopar size`.
"""

import gc
import json
import os
import resource
import runpy
import sys
import tempfile
import time
from pathlib import Path

import torch
import transformers

import autopar


def import_everything(config):
    """By a search of a toy, and by looking up the model's class."""
    toy = torch.nn.Sequential(torch.nn.Linear(8, 8), torch.nn.Linear(8, 8))
    job = autopar.Job(toy, torch.ones(4, 8), lambda model, x: model(x).mean())
    autopar.tune(job, "2xh100", mesh={"tp": 2}, trials=1)
    if config.endswith(".py"):
        runpy.run_path(config)
    else:
        getattr(transformers, json.loads(Path(config).read_text())["architectures"][0])


def sizes(job):
    """What `autopar size --gpu h100 --days 30` does. Releases before it have no such command."""
    from autopar.planner.sizing import Budget, Sizing

    pins = {"mesh": {}, "strategy": {"amp.dtype": "bf16"}}
    options = Sizing(job, "h100", Budget(days=30), pins).answer()["options"]
    return {option["devices"]: round(option["predicted"]["step_time_s"], 2) for option in options}


def main(config, devices, batch, sequence, memory=None):
    gc.set_threshold(100_000, 20, 100)  # As the command does.
    with tempfile.TemporaryDirectory() as folder:
        os.environ["AUTOPAR_CACHE"] = folder
        import_everything(config)
        started = time.process_time()
        source = [config] if config.endswith(".py") else [f"hf:{config}", int(batch), int(sequence)]
        job = autopar.Job.from_file(*source)
        built = time.process_time()
        options = {"strategy": {"amp.dtype": "bf16"}, "memory": memory, "study": f"{folder}/s.log"}
        if devices == "any":
            found = {"step_time_s": sizes(job)}
        else:
            summary = autopar.tune(job, f"{devices}xh100", **options).summary()
            found = {"search": summary["search"], "front": summary["pareto"]}
            found["best"] = summary["best"]
            found["expert_layouts"] = summary.get("expert_layouts")
        searched = time.process_time()
    return {
        "model_s": built - started,
        "search_s": searched - built,
        "peak_rss_mib": resource.getrusage(resource.RUSAGE_SELF).ru_maxrss >> 10,
        **found,
    }


if __name__ == "__main__":
    print(json.dumps(main(*sys.argv[1:])))
