import copy
import pickle
import weakref

import pytest
import torch
import transformers as tf
from torch import nn
from torch._subclasses import FakeTensorMode

from autopar.errors import AutoparError
from autopar.frontend.lazy.init import (
    adopt,
    is_lazy,
    lazy_init,
    materialize,
    materialize_model,
    named_tensors,
)

SIZES = {"hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 2, "vocab_size": 50}
SIZES |= {"num_attention_heads": 4, "num_key_value_heads": 2}


def llama(**changes):
    return tf.LlamaForCausalLM(tf.LlamaConfig(**SIZES | changes))


def lazily(build, *args, **kwargs):
    with lazy_init():
        return build(*args, **kwargs)


def assert_same(model, expected, atol=0.0):
    torch.testing.assert_close(named_tensors(model), named_tensors(expected), rtol=0, atol=atol)


class Handmade(nn.Module):
    """Initialises in every way that involves no unseeded randomness."""

    def __init__(self):
        super().__init__()
        self.viewed = nn.Parameter(torch.Tensor(4, 6))
        nn.init.ones_(self.viewed)
        self.viewed.data[1].zero_()
        self.viewed.data.t()[2:4].mul_(3)
        self.derived = nn.Parameter(self.viewed.detach().sum(0).log())
        self.viewed.data.add_(1)
        self.replaced = nn.Linear(3, 3, bias=False)
        self.replaced.weight.data = torch.arange(6.0).reshape(2, 3).t_()
        self.eye = nn.init.eye_(nn.Parameter(torch.empty(3, 4)))
        self.real = nn.Parameter(torch.tensor([1.0, 2.0]))
        self.real.data = torch.full((3,), 7.0)
        rates = torch.linspace(0, 1, 5)
        self.register_buffer("seen", torch.tensor([rates[1], rates[2].item(), rates.tolist()[3]]))
        self.register_buffer("picked", rates[rates > 0.4] * torch.from_numpy(rates.numpy())[:3])
        self.tables = [torch.ones(3, 3).tril().bool(), {"turn": torch.polar(rates, rates).conj()}]
        generator = torch.Generator().manual_seed(5)
        self.first = torch.randn(3, generator=generator)
        self.second = nn.init.trunc_normal_(torch.empty(20), generator=generator)
        self.norm = nn.BatchNorm1d(1)
        self.norm(rates[:, None])


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_replay_follows_handmade_initialisation(dtype):
    def build():
        return Handmade().to(dtype)

    model = lazily(build)
    assert is_lazy(model.viewed) and isinstance(model.viewed, nn.Parameter)
    assert_same(materialize_model(model), build())


def test_name_and_seed_choose_the_values_and_the_global_generator_is_untouched():
    state = torch.get_rng_state()
    one, other = lazily(nn.Linear, 64, 64).weight, lazily(nn.Linear, 64, 64).weight
    value = materialize(one, "a", 0)
    assert torch.equal(value, materialize(other, "a", 0))
    assert not torch.equal(value, materialize(one, "b", 0))
    assert not torch.equal(value, materialize(one, "a", 1))
    assert 0.12 < value.abs().max() <= 0.125
    assert torch.equal(state, torch.get_rng_state())


def test_order_of_replay_and_a_later_cast_change_nothing():
    forwards, backwards = materialize_model(lazily(llama)), lazily(llama).to(torch.bfloat16)
    for name, tensor in reversed(named_tensors(backwards).items()):
        adopt(tensor, materialize(tensor, name, 0))
    assert_same(backwards, forwards.to(torch.bfloat16))


def test_tensors_made_from_one_draw_agree():
    def build():
        encoder = nn.TransformerEncoder(nn.TransformerEncoderLayer(8, 2, 16, batch_first=True), 2)
        normed = nn.utils.parametrizations.weight_norm(nn.Linear(8, 8))
        return nn.ModuleList([encoder, normed, nn.Linear(8, 8)])

    model = lazily(build)
    model.append(copy.deepcopy(model[2]))
    encoder, normed, student, teacher = materialize_model(model)
    assert_same(encoder.layers[0], encoder.layers[1])
    assert_same(student, teacher)
    torch.testing.assert_close(normed.weight, normed.parametrizations.weight.original1)


def test_initialisers_that_look_at_their_values():
    with lazy_init():
        truncated = nn.init.trunc_normal_(torch.empty(100, 100), std=1.0, a=-0.5, b=0.5)
        orthogonal = nn.init.orthogonal_(torch.empty(4, 9))
        scaled = torch.randn(50)
        scaled /= scaled.abs().max().item()
    assert 0.49 < materialize(truncated, "t", 0).abs().max() <= 0.5
    assert not torch.equal(materialize(truncated, "t", 0), materialize(truncated, "t", 1))
    rows = materialize(orthogonal, "o", 0)
    torch.testing.assert_close(rows @ rows.T, torch.eye(4))
    assert materialize(scaled, "s", 3).abs().max() == pytest.approx(1)


def test_rotary_buffers_and_ties_survive():
    model = materialize_model(lazily(llama, tie_word_embeddings=True, pad_token_id=3))
    torch.testing.assert_close(model.model.rotary_emb.inv_freq, torch.tensor([1, 0.1, 0.01, 0.001]))
    assert model.lm_head.weight is model.model.embed_tokens.weight
    assert model.lm_head.weight.std().item() == pytest.approx(0.02, rel=0.1)


def test_a_model_far_larger_than_memory_builds():
    sizes = {"hidden_size": 16384, "intermediate_size": 53248, "num_hidden_layers": 126}
    model = lazily(
        llama, **sizes, num_attention_heads=128, num_key_value_heads=8, vocab_size=128256
    )
    assert sum(parameter.numel() for parameter in model.parameters()) // 10**9 == 405
    assert materialize(model.model.norm.weight, "norm", 0).eq(1).all()


PRETRAINED = {
    "tied": (lambda: llama(tie_word_embeddings=True), tf.AutoModelForCausalLM, {}),
    "cast": (llama, tf.AutoModelForCausalLM, {"dtype": torch.bfloat16}),
    "prefix": (llama, tf.AutoModel, {}),
    "fused": (
        lambda: tf.MixtralForCausalLM(tf.MixtralConfig(**SIZES, num_local_experts=3)),
        tf.AutoModelForCausalLM,
        {},
    ),
}


@pytest.mark.parametrize("case", PRETRAINED)
def test_pretrained_weights_are_read_only_on_replay(case, tmp_path):
    build, loader, options = PRETRAINED[case]
    build().save_pretrained(tmp_path, max_shard_size="30KB")
    model = lazily(loader.from_pretrained, tmp_path, **options)
    assert all(map(is_lazy, model.parameters()))
    assert_same(materialize_model(model), loader.from_pretrained(tmp_path, **options))


def test_pickled_checkpoints_load_too(tmp_path):
    saved = llama(tie_word_embeddings=True)
    saved.config.save_pretrained(tmp_path)
    torch.save(saved.state_dict(), tmp_path / "pytorch_model.bin")
    assert_same(materialize_model(lazily(tf.LlamaForCausalLM.from_pretrained, tmp_path)), saved)
    with lazy_init():
        model = llama(tie_word_embeddings=True)
        model.load_state_dict(torch.load(tmp_path / "pytorch_model.bin"))
    assert_same(materialize_model(model), saved)


def test_a_missing_head_is_initialised_and_a_lost_file_is_named(tmp_path):
    llama().save_pretrained(tmp_path)
    model = lazily(tf.AutoModelForSequenceClassification.from_pretrained, tmp_path, num_labels=30)
    (tmp_path / "model.safetensors").unlink()
    assert materialize(model.score.weight, "score", 0).std().item() == pytest.approx(0.02, rel=0.2)
    with pytest.raises(AutoparError, match=r"cannot read weights from .*model\.safetensors"):
        materialize_model(model)


def test_adapters_on_top(tmp_path):
    peft = pytest.importorskip("peft")
    base = llama()
    base.save_pretrained(tmp_path)
    with lazy_init():
        model = tf.AutoModelForCausalLM.from_pretrained(tmp_path)
        model = peft.get_peft_model(
            model, peft.LoraConfig(target_modules=["q_proj"], use_dora=True)
        )
    materialize_model(model)
    trained = {name: p for name, p in model.named_parameters() if p.requires_grad}
    assert len(trained) == 6
    assert all(p.any() != ("lora_B" in name) for name, p in trained.items())
    ids = torch.arange(6)[None]
    torch.testing.assert_close(model(ids).logits, base(ids).logits)


@pytest.mark.parametrize("lazy", [True, False])
def test_an_optimizer_follows_adopted_parameters(lazy):
    layer = lazily(nn.Linear, 4, 4, bias=False) if lazy else nn.Linear(4, 4, bias=False)
    optimizer = torch.optim.AdamW(layer.parameters(), lr=0.5, weight_decay=0, fused=True)
    layer.weight.note = "mine"
    reference, view = weakref.ref(layer.weight), layer.weight[0]
    adopt(layer.weight, torch.ones(3, dtype=torch.float64))
    layer.weight.sum().backward()
    optimizer.step()
    assert type(layer.weight) is nn.Parameter and layer.weight is reference()
    assert layer.weight.tolist() == pytest.approx([0.5] * 3)
    assert (layer.weight.note, view.shape) == ("mine", (4,))


def test_fake_tensors_can_be_adopted_for_a_dry_run():
    layer = lazily(nn.Linear, 4, 4, bias=False)
    with FakeTensorMode():
        adopt(layer.weight, torch.empty(2, 4))
        layer(torch.empty(5, 4)).sum().backward()
    assert isinstance(layer.weight, nn.Parameter) and layer.weight.grad.shape == (2, 4)


def test_using_weights_that_do_not_exist_is_refused():
    layer = lazily(nn.Linear, 2, 2)
    with pytest.raises(AutoparError, match="no values yet"):
        layer(torch.ones(2)).sum().item()
    with pytest.raises(AutoparError, match="no weights to save"):
        pickle.dumps(layer)
    with pytest.raises(AutoparError, match="w is on the meta device"):
        materialize(torch.empty(2, device="meta"), "w", 0)


def test_modules_imported_meanwhile_keep_real_constants(tmp_path, monkeypatch):
    (tmp_path / "lazy_constants.py").write_text("import torch\nTABLE = torch.ones(2)\n")
    monkeypatch.syspath_prepend(tmp_path)
    assert not is_lazy(lazily(__import__, "lazy_constants").TABLE)


class SeedsItself(nn.Module):
    def __init__(self, seed=0):
        super().__init__()
        self.unseeded = nn.Linear(3, 3)
        torch.manual_seed(seed)
        self.first = nn.Linear(5, 40)
        nn.init.trunc_normal_(self.first.weight)
        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(seed)
            self.register_buffer("features", torch.randn(7, 5) * 2, persistent=False)
        self.second = nn.Embedding(9, 4)


@pytest.mark.parametrize("backwards", [False, True])
def test_a_constructors_own_seeds_give_its_eager_values(backwards):
    expected = named_tensors(SeedsItself())
    torch.manual_seed(0)
    with lazy_init():
        tensors = named_tensors(SeedsItself())
    for name in sorted(tensors, reverse=backwards):
        first, second = (materialize(tensors[name], name, seed) for seed in (1, 2))
        is_seeded = "unseeded" not in name
        assert torch.equal(first, second) == torch.equal(first, expected[name]) == is_seeded, name
