import pytest
import small_models
import tiny_gpt
import torch
import torch.distributed as dist
from exactness import built, hand_plan
from torch import nn

import autopar
from autopar.runtime.ranks.launch import run_ranks

STAGE_3 = {"sharding.stage": 3}


def lazily(build, seed=0):
    torch.manual_seed(seed)
    with autopar.lazy_init():
        return build()


def initial_states(contexts):
    # Only rank 0's seed counts.
    models = [lazily(tiny_gpt.build_model, dist.get_rank()) for _ in range(len(contexts) + 1)]
    engines = [autopar.Engine(m, context=c) for m, c in zip(models, [*contexts, None])]
    engines.append(autopar.Engine(lazily(tiny_gpt.build_model, 1), context=contexts[0]))
    return [engine.full_state_dict() for engine in engines]


def test_initial_weights_are_the_same_under_every_plan():
    model, batch = lazily(tiny_gpt.build_model), tiny_gpt.example_batch()
    layouts = [("dp=2", STAGE_3), ("tp=2", None), ("pp=2", None)]
    contexts = [hand_plan(model, batch, *layout, tiny_gpt.compute_loss) for layout in layouts]
    first, *others, reseeded = run_ranks(initial_states, 2, contexts)[0]
    for state in others:
        torch.testing.assert_close(state, first, rtol=0, atol=0)
    assert not torch.equal(reseeded["head.weight"], first["head.weight"])
    assert first["head.weight"].std() == pytest.approx(0.3, rel=0.2)
    assert first["gain"] == 0.9 and bool((first["blocks.1.norm.weight"] == 1).all())


def tied_llama_starts(context, folder):
    from transformers import AutoModelForCausalLM

    model, batch = lazily(small_models.llama), small_models.tokens()
    engine = autopar.Engine(model, context=context)
    torch.testing.assert_close(model.model.rotary_emb.inv_freq, torch.tensor([1, 0.1, 0.01, 0.001]))
    assert model.lm_head.weight is model.model.embed_tokens.weight
    loss = engine.evaluate(batch)
    engine.export(folder)

    plain = AutoModelForCausalLM.from_pretrained(folder)
    torch.testing.assert_close(loss, plain(**batch).loss)
    pretrained = lazily(lambda: AutoModelForCausalLM.from_pretrained(folder), seed=5)
    assert type(pretrained.lm_head.weight) is not nn.Parameter
    output = autopar.Engine(pretrained, context=context).predict(batch)
    torch.testing.assert_close((output.loss, output.logits), (loss, plain(**batch).logits))


def test_ties_computed_buffers_and_pretrained_weights_survive(tmp_path):
    context = hand_plan(built(small_models.llama), small_models.tokens(), "pp=2")
    run_ranks(tied_llama_starts, 2, context, tmp_path)


def stack(layers, width):
    return nn.Sequential(*(nn.Linear(width, width) for _ in range(layers)))


def mean_square(model, batch):
    return model(batch).square().mean()


def status_bytes(field):
    with open("/proc/self/status") as file:
        return next(int(line.split()[1]) << 10 for line in file if line.startswith(field))


def peak_shares(context, layers, width, folder):
    """The most that the process has grown by in each phase, over the size of all weights."""
    import autopar.runtime.checkpoint.state

    model = lazily(lambda: stack(layers, width))
    total, base = sum(p.numel() * 4 for p in model.parameters()), status_bytes("VmRSS")
    shares = {}

    def measured(phase, work):
        with open("/proc/self/clear_refs", "w") as file:
            file.write("5")  # Restarts the high-water mark.
        result = work()
        shares[phase] = (status_bytes("VmHWM") - base) / total
        return result

    engine = measured("start", lambda: autopar.Engine(model, mean_square, context=context))
    measured("save", lambda: engine.save(folder))
    measured("load", lambda: engine.load(folder))
    return shares


@pytest.mark.parametrize(
    ("layers", "width"), [(96, 1024), pytest.param(16, 4096, marks=pytest.mark.slow)]
)
def test_no_rank_holds_more_than_two_fifths_of_the_weights(tmp_path, layers, width):
    model = lazily(lambda: stack(layers, width))
    context = hand_plan(model, torch.ones(4, width), "dp=4", STAGE_3, mean_square)
    for shares in run_ranks(peak_shares, 4, context, layers, width, tmp_path):
        print(shares)
        assert min(shares.values()) >= 0.25 and max(shares.values()) <= 0.4


def seeds_by_rank(context):
    with autopar.lazy_init():
        torch.manual_seed(dist.get_rank())
        model = tiny_gpt.build_model()
    with pytest.raises(autopar.AutoparError, match="rank 1 set another seed within lazy_init"):
        autopar.Engine(model, tiny_gpt.compute_loss, context=context)


def test_ranks_whose_constructors_seed_differently_are_refused():
    job = (tiny_gpt.build_model(), tiny_gpt.example_batch())
    run_ranks(seeds_by_rank, 2, hand_plan(*job, "dp=2", None, tiny_gpt.compute_loss))
