"""What `autopar run` writes of a model file's own classes opens without autopar."""

import subprocess
import sys
from pathlib import Path

import pytest

from autopar.cli.main import main

JOB = """
import torch, transformers, huggingface_hub
def example_batch(): return torch.randn(8, 8)
def compute_loss(model, x): return model.layer(x).square().mean()
"""
HUB = """
class Net(torch.nn.Module, huggingface_hub.PyTorchModelHubMixin):
    def __init__(self):
        super().__init__()
        self.layer = torch.nn.Linear(8, 4)
build_model = Net
"""
AUTO = """
class Config(transformers.PretrainedConfig):
    model_type = "own"
class Net(transformers.PreTrainedModel):
    config_class = Config
    def __init__(self, config):
        super().__init__(config)
        self.layer = torch.nn.Linear(8, 4)
        self.post_init()
Config.register_for_auto_class(), Net.register_for_auto_class("AutoModel")
def build_model(): return Net(Config())
"""
OPENS = {
    HUB: "import own; model = own.Net.from_pretrained('out')",
    AUTO: "from transformers import AutoModel as A; model = A.from_pretrained('out', "
    "trust_remote_code=True)",
}


@pytest.mark.parametrize(
    "source", [HUB, pytest.param(AUTO, marks=pytest.mark.slow)], ids=["mixin", "auto class"]
)
def test_an_export_of_split_weights_opens(source, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("HF_HOME", str(tmp_path / "hub"))
    Path("own.py").write_text(JOB + source)
    plan = "predict own.py --cluster 2xh100 --mesh dp=2 --set sharding.stage=3 --out plan.pkl"
    assert main(plan.split()) == 0
    assert main(["run", "own.py", "--context=plan.pkl", "--steps=1", "--export=out"]) == 0
    check = "assert model.layer.weight.shape == (4, 8)"
    subprocess.run([sys.executable, "-c", f"{OPENS[source]}; {check}"], check=True)
