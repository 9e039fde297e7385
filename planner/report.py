"""report.html: the results as one file that needs no network."""

import html
from typing import Any

from autopar.planner import phrases


def render_report(summary: Any, details: Any, pareto_contexts: Any, cluster: Any, folder: Any) -> str:
    return f"<!doctype html><meta charset=utf-8><h1>{html.escape(phrases.headline(summary))}</h1>"
