import json
import subprocess
import sys
from pathlib import Path

import pytest
import torch

import autopar
from autopar.frontend import capture_cache
from autopar.frontend.capture_cache import cached_capture
from autopar.ir.plan.precision import Precision

CONFIG = {"hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 2, "vocab_size": 64}
CONFIG |= {"num_attention_heads": 4, "num_key_value_heads": 2}


@pytest.mark.parametrize("kind", ["Llama", "Mixtral"])
def test_a_capture_is_reused_only_for_the_same_job(kind, tmp_path, monkeypatch):
    monkeypatch.setenv("AUTOPAR_CACHE", str(tmp_path / "cache"))
    captures, capture = [], capture_cache.capture
    monkeypatch.setattr(
        capture_cache, "capture", lambda *a, **k: captures.append(1) or capture(*a, **k)
    )
    path = tmp_path / "config.json"
    path.write_text(
        json.dumps(CONFIG | {"model_type": kind.lower(), "architectures": [f"{kind}ForCausalLM"]})
    )

    def graph(seq=8, dtype=None):
        return cached_capture(autopar.Job.from_file(f"hf:{path}", 4, seq), Precision(dtype), "cuda")

    first, again = graph(), graph()
    assert len(captures) == 1
    assert (str(again), again.fingerprint) == (str(first), first.fingerprint)
    assert (
        autopar.tune(autopar.Job.from_file(f"hf:{path}", 4, 8), "2xh100", trials=2).best.graph
        == first.fingerprint
    )
    assert len(captures) == 1
    assert graph(seq=12).example["s"] == 12
    assert "bfloat16" in str(graph(dtype=torch.bfloat16))
    for file in (tmp_path / "cache" / "captures").iterdir():
        file.write_bytes(file.read_bytes()[:100])
    assert graph().fingerprint == first.fingerprint
    assert len(captures) == 4


@pytest.mark.slow
def test_two_processes_agree_on_the_key():
    config = Path(__file__).parents[2] / "benchmarks" / "configs" / "llama-3-8b.json"
    code = f"import autopar; print(autopar.Job.from_file('hf:{config}').fingerprint_sources())"
    first, second = (subprocess.check_output([sys.executable, "-c", code]) for _ in range(2))
    assert first == second and len(first.strip()) == 64
