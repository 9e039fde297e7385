"""Where a pipeline is cut: the first block of each chunk."""

import itertools
import re
from collections.abc import Mapping

from autopar.errors import PlanError, did_you_mean
from autopar.ir.graph import Graph

Cuts = tuple[int, ...]  # For each chunk after the first, the index of its first block.


def check_enough_blocks(graph: Graph, chunks: int) -> None:
    if len(graph.blocks) < chunks:
        raise PlanError(
            f"the model has {len(graph.blocks)} blocks with weights, too few for {chunks} "
            "pipeline stages. Lower pp or pipeline.virtual_stages."
        )


def even_cuts(graph: Graph, chunks: int) -> Cuts:
    """The same number of layers in each chunk, as nearly as can be."""
    check_enough_blocks(graph, chunks)
    starts = [index for index, block in enumerate(graph.blocks) if block.is_layer]
    if len(starts) < chunks:
        starts = list(range(len(graph.blocks)))
    return tuple(starts[-(-chunk * len(starts) // chunks)] for chunk in range(1, chunks))


def pinned_cuts(graph: Graph, spec: str | Mapping[str, str] | None, chunks: int) -> Cuts:
    """Those that `pipeline.split_spec` asks for; none if they are left to the caller."""
    check_enough_blocks(graph, chunks)
    return cuts_from_spec(graph, spec, chunks) if spec and chunks > 1 else ()


def cuts_from_spec(graph: Graph, spec: str | Mapping[str, str], chunks: int) -> Cuts:
    """`pipeline.split_spec`: a list of layers to divide equally, or the modules to cut at."""
    spans: dict[str, list[int]] = {}
    for index, block in enumerate(graph.blocks):
        for module in {node.module for node in block.nodes}:
            parts = module.split(".")
            for length in range(1, len(parts) + 1):
                spans.setdefault(".".join(parts[:length]), []).append(index)
    if isinstance(spec, str):
        starts = sorted(
            at[0] for name, at in spans.items() if re.fullmatch(re.escape(spec) + r"\.\d+", name)
        )
        if not starts:
            lists = {name.rpartition(".")[0] for name in spans if re.search(r"\.\d+$", name)}
            raise PlanError(
                f"split_spec {spec!r} matches no numbered layers.{did_you_mean(spec, lists)}"
            )
        if len(starts) % chunks:
            raise PlanError(
                f"the {len(starts)} layers of {spec!r} do not divide among {chunks} stages. "
                "Name the cuts in a dict, or leave split_spec out and let the search place them."
            )
        cuts = starts[:: len(starts) // chunks][1:]
    else:
        for name in spec:
            if name not in spans:
                raise PlanError(
                    f"split_spec names {name!r}, which runs no op.{did_you_mean(name, spans)}"
                )
        cuts = [
            spans[name][-1] + 1 if point == "END" else spans[name][0]
            for name, point in spec.items()
        ]
    bounds = [0, *cuts, len(graph.blocks)]
    if len(cuts) != chunks - 1 or any(a >= b for a, b in itertools.pairwise(bounds)):
        raise PlanError(
            f"split_spec must give {chunks - 1} different cuts between blocks, in the order that "
            f"they run, for {chunks} stages. The blocks are "
            f"{', '.join(block.name for block in graph.blocks[:12])}"
            f"{' …' * (len(graph.blocks) > 12)}."
        )
    return tuple(cuts)
