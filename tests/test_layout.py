"""Rules of the source that import-linter cannot state."""

import ast
import re
from collections import Counter

from source_copy import LAYERS, ROOT

SOURCES = [path for layer in LAYERS for path in (ROOT / layer).rglob("*.py")]
PRIVATE = re.compile(r"torch(\.\w+)*\.(_(?!_)|fx\.experimental)")


def test_folders_are_small():
    counts = Counter(path.parent for path in SOURCES)
    assert {folder.name for folder, count in counts.items() if count > 14} == {"ops", "cli"}


def dotted_names(path):
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.Import | ast.ImportFrom):
            prefix = f"{node.module}." if isinstance(node, ast.ImportFrom) else ""
            yield from (prefix + alias.name for alias in node.names)
        elif isinstance(node, ast.Attribute):
            yield ast.unparse(node)


def test_private_torch_names_come_through_one_module():
    found = {
        (path.name, name)
        for path in SOURCES
        for name in dotted_names(path)
        if PRIVATE.match(name) and not name.startswith("torch.ops.")
    }
    assert {file for file, _ in found} == {"torch_internals.py"}, [
        entry for entry in found if entry[0] != "torch_internals.py"
    ]
