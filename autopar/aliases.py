"""Other words for our axes, fields and values: Paddle's, torch's and YAML's."""

_ALIASES = {
    "mp": "tp",
    "dp_optimization.overlap_comm_cacl": "dp_optimization.overlap_comm_calc",
    **{"os": "1", "os_g": "2", "p_g_os": "3"},
    **{"float32": "fp32", "bfloat16": "bf16", "float16": "fp16"},
    **{"yes": "true", "on": "true", "no": "false", "off": "false"},
}


def canonical(word: object) -> str:
    """In lower case, with underscores, and as autopar calls it."""
    text = str(word).strip().lower().replace("-", "_").removeprefix("torch.")
    return _ALIASES.get(text, text)
