"""Reading strategy settings from files and from the command line."""

import json
import re
import tomllib
from pathlib import Path
from typing import Any

from autopar.errors import PlanError
from autopar.files import read_text
from autopar.typed_text import plain, strict_json, unique


def parse_assignment(text: str) -> tuple[str, Any]:
    name, equals, value = (part.strip() for part in plain(text).partition("="))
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
    text = plain(read_text(path))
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
    # YAML reads `stage:1` as one word, which then stands where a mapping should.
    for value in settings.values() if isinstance(settings, dict) else [settings]:
        if isinstance(value, str) and (tight := re.match(r"([A-Za-z][\w.]*):(\w+)", value)):
            raise PlanError(f"{path}: {tight[0]} lacks a space. Write {tight[1]}: {tight[2]}.")
    if settings is not None and not isinstance(settings, dict):
        raise PlanError(f'{path} must hold a mapping of settings, such as {{"sharding.stage": 1}}.')
    return settings or {}


def _json(text: str) -> Any:
    """JSON, also with comments, trailing commas or Python's spelling."""
    text = strict_json(text)
    try:
        return json.loads(text, object_pairs_hook=unique)
    except json.JSONDecodeError as error:
        try:
            return _yaml(text)
        except ValueError:
            raise error from None


def _toml(text: str) -> Any:
    try:
        return tomllib.loads(text)
    except tomllib.TOMLDecodeError as error:
        if not str(error).startswith(("Invalid value", "Expected newline")):
            raise
        raise ValueError(
            f'{error}. TOML wants text in quotes, as in dtype = "bf16", and true or false in '
            "lower case."
        ) from None


def _yaml(text: str) -> Any:
    import yaml  # Only here: a training node may have little but torch.

    class Loader(yaml.SafeLoader):
        def construct_mapping(self, node: Any, deep: bool = False) -> Any:
            own = [pair for pair in node.value if not pair[0].tag.endswith(":merge")]
            unique((str(key.value), self.construct_object(item, deep=True)) for key, item in own)
            return super().construct_mapping(node, deep)

    # YAML would read 010 as octal and 1:30 in base 60, so each field reads its own text.
    Loader.add_constructor("tag:yaml.org,2002:int", lambda _, node: node.value)
    try:
        documents = [d for d in yaml.load_all(text.expandtabs(), Loader) if d is not None]
    except yaml.YAMLError as error:
        cause = " ".join(str(error).replace('in "<unicode string>",', "at").split())
        if (tab := re.search(r"(?m)^ *\t", text)) and re.search(r"(?m)^ +\S", text):
            line = text.count("\n", 0, tab.start()) + 1
            cause = (
                f"line {line} is indented with a tab, and others with spaces. Use spaces: {cause}"
            )
        raise ValueError(cause) from None
    if len(documents) > 1:
        raise ValueError("it holds several documents. Keep one.")
    return documents[0] if documents else None
