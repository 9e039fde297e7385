"""How quick and how good the search is on large models, with no GPU.

    python benchmarks/search.py [PART ...] [--out results/search.json]

speed:     the whole command from a cold start, and its peak memory.
release:   the search alone, beside that of release 0.1.0.
scaling:   ten times the layers, and ten times the devices.
winners:   for each shape of job, its winner beside an expert's layouts and the bound.
size:      the answer of autopar size for Llama-70B, beside the time of one search.
quality:   against a grid of hand layouts, the bound, other seeds, random draws and a dry run.
mcmc:      what the chain gains over the study's best, under tight memory caps.
experts:   two mixtures of experts, beside NVIDIA's layouts and the time of Llama-405B's search.
"""

import argparse
import contextlib
import gc
import itertools
import json
import math
import os
import random
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import autopar
from autopar.costmodel.profiles import load_cluster
from autopar.files import write_atomically
from autopar.planner.predict import hand_layout
from autopar.planner.report.phrases import describe, plan_text
from autopar.planner.search.best_first import Proposal
from autopar.planner.search.run import Search
from autopar.planner.search.score import make_scorer
from autopar.planner.search.space import (
    LEVEL,
    MICRO_BATCHES,
    MODE,
    STAGE,
    VIRTUAL,
    random_candidate,
)
from autopar.planner.search.study import Study
from autopar.runtime.checks.dry_run import dry_run

ROOT = Path(__file__).resolve().parent.parent
RELEASE = "d06a85d"
CONFIGS = Path(__file__).parent / "configs"
BALANCED = Path(__file__).parent / "deepseek_balanced.py"
CASES = {  # devices, batch, sequence
    "llama-3-8b": (64, 512, 4096),
    "llama-70b": (512, 1024, 4096),
    "llama-405b": (8192, 2048, 8192),
    "mixtral-8x7b": (128, 512, 4096),
}
SHAPES = {name: (name, *case) for name, case in CASES.items()} | {
    "qwen3-30b-a3b": ("qwen3-30b-a3b", 16, 1024, 4096),
    "llama-3-8b at 128K": ("llama-3-8b", 64, 16, 131072),
    "flan-t5-xxl": ("flan-t5-xxl", 32, 256, 512),
    "llama-70b in 50 GiB": ("llama-70b", 32, 64, 4096, "50GiB"),
    "deepseek-v3": ("deepseek-v3", 1024, 4096, 4096),
}
ROUNDS = 3
TIGHT = [  # model, cluster, batch, cap, mesh, pinned schedule; the sequence is 4096
    ("llama-3-8b", "8xh100", 64, "30GiB", "pp=8", "1f1b"),
    ("llama-3-8b", "8xh100", 64, "30GiB", "pp=8", None),
    ("llama-70b", "32xh100", 64, "50GiB", "pp=8", "1f1b"),
    ("mixtral-8x7b", "32xa100-40g", 64, None, None, None),
]
BF16 = {"amp.dtype": "bf16"}
# Devices and batch; then dp, tp, pp, ep, chunks on a stage and the sharding stage of NVIDIA's runs
# with Megatron-Bridge, NeMo Automodel and DGX Cloud. Their expert groups include the ranks of tp.
PUBLISHED = {
    ("qwen3-30b-a3b", 16, 1024): [(1, 1, 1, 16, 1, 1), (1, 1, 2, 8, 12, 1)],
    ("deepseek-v3", 1024, 8192): [(2, 2, 8, 32, 4, 1), (1, 2, 16, 32, 1, 1), (4, 1, 4, 64, 8, 3)],
}


def cold_command(config, devices, batch, seq):
    """And a second run that finds the capture cached, and no study."""
    flags = f"--batch {batch} --seq {seq} --cluster {devices}xh100 --precision bf16 --json".split()
    command, figures = [sys.executable, "-m", "autopar", "tune", f"hf:{config}", *flags], {}
    with tempfile.TemporaryDirectory() as folder:
        for run in ("cold", "cached"):
            started = time.perf_counter()
            process = subprocess.Popen(
                [*command, "--out", f"{folder}/{run}"],
                env=os.environ | {"AUTOPAR_CACHE": folder},
                stdout=subprocess.DEVNULL,
            )
            _, status, usage = os.wait4(process.pid, 0)
            if status:
                raise SystemExit(f"{command} failed")
            figures[f"{run}_s"] = round(time.perf_counter() - started, 1)
            figures[f"{run}_cpu_s"] = round(usage.ru_utime + usage.ru_stime, 1)
            figures.setdefault("peak_rss_mib", usage.ru_maxrss >> 10)
    return figures


def speed(names):
    return {n: cold_command(CONFIGS / f"{n}.json", *CASES[n]) for n in names if n in CASES}


@contextlib.contextmanager
def tree_of(commit):
    with tempfile.TemporaryDirectory() as folder:
        archive = subprocess.run(
            ["git", "archive", commit], cwd=ROOT, capture_output=True, check=True
        )
        subprocess.run(["tar", "x", "-C", folder], input=archive.stdout, check=True)
        yield folder


def search_once(tree, config, *sizes):
    config = config if isinstance(config, Path) else CONFIGS / f"{config}.json"
    command = [sys.executable, ROOT / "benchmarks" / "search_once.py", config, *map(str, sizes)]
    environment = os.environ | {"PYTHONPATH": str(tree)}
    return json.loads(subprocess.check_output(command, env=environment))


def interleaved(runs):
    """For each run's arguments: its median time, also over the first run's of the same round."""
    rounds = [[search_once(*run) for run in runs.values()] for _ in range(ROUNDS)]
    return {
        name: {
            "search_s": round(statistics.median(r[at]["search_s"] for r in rounds), 2),
            "over_first": round(
                statistics.median(r[at]["search_s"] / r[0]["search_s"] for r in rounds), 2
            ),
            "peak_rss_mib": max(r[at]["peak_rss_mib"] for r in rounds),
        }
        for at, name in enumerate(runs)
    }


def release(names):
    with tree_of(RELEASE) as old:
        return {
            name: interleaved({"now": (ROOT, *SHAPES[name]), RELEASE: (old, *SHAPES[name])})
            for name in ("llama-3-8b", "llama-405b", "deepseek-v3")
            if name in names
        }


def scaling(names):
    config, runs = json.loads((CONFIGS / "llama-3-8b.json").read_text()), {}
    with tempfile.TemporaryDirectory() as folder:
        for layers, devices in ((16, 64), (160, 64), (16, 640)):
            path = Path(folder, f"{layers}.json")
            path.write_text(json.dumps(config | {"num_hidden_layers": layers}))
            runs[f"{layers} layers on {devices}"] = (ROOT, path, devices, 8 * devices, 4096)
        return interleaved(runs)


def size(_):
    name, _, *batch = SHAPES["llama-70b"]
    return interleaved({"tune": (ROOT, *SHAPES[name]), "size": (ROOT, name, "any", *batch)})


def winners(names):
    figures = {}
    for name in names:
        run = search_once(ROOT, *SHAPES[name])
        best, search = run["best"], run["search"]
        step_s = best["predicted"]["step_time_s"]
        figures[name] = {
            "winner": plan_text(best),
            "step_time_s": round(step_s, 4),
            "mfu": round(best["predicted"]["mfu"], 3),
            "search_s": round(run["search_s"], 1),
            "winner_over_bound": round(step_s / search["lower_bound_s"], 3),
            "over_winner": {
                layout["name"]: round(layout["predicted"]["step_time_s"] / step_s, 3)
                for layout in run["expert_layouts"]
            },
        }
    return figures


def best_hand_layout(job, cluster):
    """Every dp×tp×pp×ep, sharding stage, recompute mode, micro-batch count and interleaving.

    tp goes up to 8. One is skipped only if the same layout with full recompute does not fit, or if
    its bound, which counts on neither sharding nor recompute, is above the best so far.
    """
    plain = {LEVEL: "O2", "ep_optimization.overlap": False, "ep_optimization.fold_tp": False}
    scorer = make_scorer(job, load_cluster(cluster), {"sep": 1}, BF16 | plain)
    variant = scorer.space.first_variant  # Where a fused loss is the likelier, these have it too.
    floors, space = Search(scorer).floors(variant), scorer.space
    shapes = [
        (m, toggles) for m in space.meshes if m.tp <= 8 for toggles in space.shapings(m, variant)
    ]

    def floor_s(shape):
        return floors.shared_s(shape[0], shape[1][MICRO_BATCHES], 1 << 60)

    layers = sum(block.is_layer for block in space.example_graph.blocks)
    layouts = [
        (mesh, toggles | {STAGE: stage, VIRTUAL: virtual})
        for mesh, toggles in sorted(shapes, key=floor_s)
        for stage, virtual in itertools.product(range(4), (1, 2, 4))
        if virtual == 1 or 1 < mesh.pp <= layers // virtual
    ]
    for mesh, toggles in layouts:
        if scorer.best and floor_s((mesh, toggles)) > scorer.best.time_s:
            break
        for mode in ("full", "selective", "none"):
            strategy = autopar.Strategy(toggles | {MODE: mode})
            if not scorer.fits(scorer.score(hand_layout(scorer, mesh, strategy), "hand")):
                break
    best = scorer.best
    return (
        best.time_s,
        describe(best.candidate.mesh, scorer.strategy(best.candidate)),
        3 * len(layouts),
    )


def with_random_sampler(job, cluster, result, seed):
    """The best times of the study and of the chain after it, when meshes and toggles are drawn.

    The draws get all of the study's simulations, also those that it spent on the front.
    """
    scorer = make_scorer(job, load_cluster(cluster), None, BF16)
    search, chance = Search(scorer, seed), random.Random(seed)
    study = Study(search.solver, seed, None)
    while len(scorer.scored) < sum(p["source"] == "optuna" for p in result.details["tried"]):
        with search.solver.unless_refused():
            drawn = random_candidate(scorer.space, chance)
            study.run(Proposal(drawn.mesh, drawn.settings, scorer.memory_cap))
    drawn_s = scorer.best.time_s if scorer.best else math.inf
    search.refine()
    return drawn_s, scorer.best.time_s if scorer.best else math.inf


def job_of(name, batch, seq):
    return autopar.Job.from_file(f"hf:{CONFIGS / name}.json", batch, seq)


def mcmc_gain(search):
    return round(search["mcmc"]["start_s"] / search["mcmc"]["end_s"] - 1, 4)


def mcmc(names):
    figures = {}
    for name, cluster, batch, cap, mesh, schedule in (case for case in TIGHT if case[0] in names):
        strategy = BF16 | ({"pipeline.schedule": schedule} if schedule else {})
        job = job_of(name, batch, 4096)
        result = autopar.tune(job, cluster, mesh=mesh, strategy=strategy, memory=cap)
        figures[", ".join(filter(None, [f"{name} on {cluster}", cap, mesh, schedule]))] = {
            "winner": describe(result.best.mesh, result.best.strategy),
            "step_time_s": round(result.best.predicted["step_time_s"], 4),
            "mcmc_gain": mcmc_gain(result.facts["search"]),
        }
    return figures


def at_its_best(job, cluster, dp, tp, pp, ep, virtual, stage):
    """A published layout, with the recompute, overlap, cuts and micro-batches that suit it here."""
    mesh = {"dp": dp, "tp": tp, "pp": pp, "ep": ep, "sep": 1}
    pins = BF16 | {STAGE: stage, VIRTUAL: virtual, "ep_optimization.fold_tp": tp > 1}
    pins["pipeline.schedule"] = "interleaved" if virtual > 1 else "1f1b"
    try:
        return figures_of(autopar.tune(job, cluster, mesh=mesh, strategy=pins).best)
    except autopar.AutoparError as error:
        return {"plan": str(mesh), "failed": str(error).splitlines()[0]}


def figures_of(plan):
    return {
        "plan": describe(plan.mesh, plan.strategy),
        "step_time_s": round(plan.predicted["step_time_s"], 2),
        "first_pass_s": round(plan.predicted["first_pass_s"], 2),
        "peak_gib": round(plan.predicted["peak_memory_bytes"] / 2**30, 1),
    }


def experts(names):
    cases = {case: layouts for case, layouts in PUBLISHED.items() if case[0] in names}
    runs = {"llama-405b": (ROOT, *SHAPES["llama-405b"])} | {c[0]: (ROOT, *c, 4096) for c in cases}
    if "deepseek-v3" in names:
        runs[BALANCED.stem] = (ROOT, BALANCED, *runs["deepseek-v3"][2:])
    figures = interleaved(runs)
    for (name, devices, batch), layouts in cases.items():
        job, cluster = job_of(name, batch, 4096), f"{devices}xh100"
        if name == "deepseek-v3":
            name, job = BALANCED.stem, autopar.Job.from_file(str(BALANCED))
        figures[name]["winner"] = figures_of(autopar.tune(job, cluster, strategy=BF16).best)
        figures[name]["published"] = [at_its_best(job, cluster, *layout) for layout in layouts]
    return figures


def quality_of(name, seeds):
    devices, batch, seq = CASES[name]
    job, cluster = job_of(name, batch, seq), f"{devices}xh100"
    results = [autopar.tune(job, cluster, strategy=BF16, seed=seed) for seed in range(seeds)]
    best, search = results[0].best, results[0].facts["search"]
    times = [result.best.predicted["step_time_s"] for result in results]
    hand_s, hand, layouts = best_hand_layout(job, cluster)
    drawn = [with_random_sampler(job, cluster, one, seed) for seed, one in enumerate(results)]
    studied, refined = (sorted(round(s / times[0], 3) for s in part) for part in zip(*drawn))
    memory = best.predicted["memory_bytes"]
    tensors = max(
        s["peak_memory_bytes"] - s["memory_bytes"]["reserve"] for s in best.predicted["stages"]
    )
    dry = dry_run(job, best)["peak_memory_bytes"]
    return {
        "winner": describe(best.mesh, best.strategy),
        "step_time_s": round(times[0], 4),
        "best_hand_layout": hand,
        "hand_layouts": layouts,
        "hand_over_winner": round(hand_s / times[0], 4),
        "winner_over_bound": round(times[0] / search["lower_bound_s"], 3),
        "seeds": seeds,
        "seed_spread": round(max(times) / min(times) - 1, 4),
        "evaluations": search["evaluations"],
        "random_over_winner": [s if s < math.inf else None for s in studied],
        "random_then_mcmc_over_winner": [s if s < math.inf else None for s in refined],
        "mcmc_gain": mcmc_gain(search),
        "tensor_bytes_over_dry_run": round(tensors / dry, 4),
        "with_reserve_over_dry_run": round(sum(memory.values()) / dry, 4),
    }


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parts = {
        "speed": speed,
        "release": release,
        "scaling": scaling,
        "size": size,
        "winners": winners,
        "quality": lambda names: {n: quality_of(n, args.seeds) for n in names if n in CASES},
        "mcmc": mcmc,
        "experts": experts,
    }
    parser.add_argument("parts", nargs="*", default=list(parts))
    parser.add_argument("--models", nargs="*", choices=SHAPES, default=list(SHAPES))
    parser.add_argument("--seeds", type=int, default=5)
    parser.add_argument("--out", type=Path, help="parts that were not run keep their figures")
    args = parser.parse_args()
    gc.set_threshold(100_000, 20, 100)  # As the command does.
    for part in args.parts:
        figures = parts[part](args.models)
        print(part, json.dumps(figures, indent=1), flush=True)
        if args.out:
            results = json.loads(args.out.read_text()) if args.out.exists() else {}
            results[part] = results.get(part, {}) | figures
            write_atomically(args.out, json.dumps(results, indent=1) + "\n")


if __name__ == "__main__":
    main()
