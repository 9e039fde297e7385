"""Reading strategy settings from files and from the command line."""

import json
import re
import tomllib
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from autopar.ir.errors import PlanError
from autopar.ir.files import read_text

# What word processors and web pages put in place of plain characters. No setting holds them.
_PLAIN = str.maketrans(
    {"“": '"', "”": '"', "‘": "'", "’": "'", "\u00a0": " ", "\u200b": None, "\ufeff": None}
    | {"\x1a": None}
)
_JSON_STRING = r'("(?:\\.|[^"\\\n])*")'


def parse_assignment(text: str) -> tuple[str, Any]:
    name, equals, value = (part.strip() for part in text.translate(_PLAIN).partition("="))
    if not (name and equals and value):
        raise PlanError(f"cannot read the setting {text!r}. Write it like sharding.stage=1.")
    if value[0] not in "[{":
        return name, value.strip("'\"")
    try:
        return name, _yaml(re.sub(r":(?=\S)", ": ", value))
    except ValueError:
        raise PlanError(f"cannot read the value in {text!r}. Check its brackets.") from None


def read_settings(path: str | Path) -> dict[str, Any]:
    """The mapping in a JSON, YAML or TOML file, whatever the file is called."""
    text = re.sub(r"(?m)^```\w* *$", "", read_text(path).translate(_PLAIN))  # Markdown fences.
    if not text.strip():
        raise PlanError(f'{path} is empty. Write settings in it, such as {{"sharding.stage": 1}}.')
    if re.match(r"(\s|//[^\n]*\n|/\*.*?\*/)*+\{", text, re.DOTALL):
        language, parse = "JSON", _json
    elif re.match(r"""(\s|#[^\n]*\n)*+(\[\s*[\w"']|[\w."' -]+=)""", text):
        language, parse = "TOML", _toml
    else:
        language, parse = "YAML", _yaml
    try:
        settings = parse(text)
    except (ValueError, RecursionError) as error:
        raise PlanError(f"{path} is not valid {language}: {error}") from None
    if isinstance(settings, dict) and list(settings) == ["strategy"]:
        settings = settings["strategy"]
    if settings is not None and not isinstance(settings, dict):
        raise PlanError(f'{path} must hold a mapping of settings, such as {{"sharding.stage": 1}}.')
    return settings or {}


def _unique(pairs: Iterable[tuple[Any, Any]]) -> dict[Any, Any]:
    mapping: dict[Any, Any] = {}
    for key, value in pairs:
        if key in mapping and mapping[key] != value:
            raise ValueError(f"{key!r} is given twice, with different values. Keep one.")
        mapping[key] = value
    return mapping


def _json(text: str) -> Any:
    """JSON, also with comments, trailing commas or Python's spelling."""
    for noise in (r"//[^\n]*|/\*.*?\*/", r",(?=\s*[}\]])"):
        text = re.sub(
            f"{_JSON_STRING}|{noise}",
            lambda found: found[1] or "\n" * found[0].count("\n"),
            text,
            flags=re.DOTALL,
        )
    try:
        return json.loads(text, object_pairs_hook=_unique)
    except json.JSONDecodeError as error:
        try:
            return _yaml(text)
        except ValueError:
            raise error from None


def _toml(text: str) -> Any:
    return tomllib.loads(text)


def _yaml(text: str) -> Any:
    import yaml  # Only here: a training node may have little but torch.

    class Loader(yaml.SafeLoader):
        def construct_mapping(self, node: Any, deep: bool = False) -> Any:
            own = [pair for pair in node.value if not pair[0].tag.endswith(":merge")]
            _unique((str(key.value), self.construct_object(item, deep=True)) for key, item in own)
            return super().construct_mapping(node, deep)

    # YAML would read 010 as octal and 1:30 in base 60, so each field reads its own text.
    Loader.add_constructor("tag:yaml.org,2002:int", lambda _, node: node.value)
    try:
        documents = [d for d in yaml.load_all(text.expandtabs(), Loader) if d is not None]
    except yaml.YAMLError as error:
        raise ValueError(
            " ".join(str(error).replace('in "<unicode string>",', "at").split())
        ) from None
    if len(documents) > 1:
        raise ValueError("it holds several documents. Keep one.")
    return documents[0] if documents else None
