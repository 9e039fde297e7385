"""All that transformers lists is exact under dp, tp and pp, or is refused by name."""

from collections import Counter

import pytest
from architecture_checks import sweep
from architectures import listed, tiny

from autopar.frontend.capture import capture
from autopar.frontend.job import default_loss


def test_one_that_reads_its_batch(tmp_path):
    found = sweep(["Idefics3ForConditionalGeneration"], tmp_path / "log")
    for result in found.values():
        assert result["outcome"] == "exact" and result["reads_values"] and not result["lacks_media"]


def test_a_first_pass_may_rebuild_a_module_around_the_same_weights():
    subject = tiny("BigBirdForMaskedLM")  # Its attention becomes dense, for so short a text.
    assert capture(subject.model, default_loss, subject.batch).blocks


@pytest.mark.slow
@pytest.mark.timeout(3 * 3600)
def test_every_architecture(tmp_path):
    found = sweep(list(listed()), tmp_path / "log")
    assert {name: r for name, r in found.items() if r["outcome"] in ("wrong", "crash")} == {}
    count = Counter(result["outcome"] for result in found.values())
    trained = count["exact"] + count["refused"]
    assert trained >= 0.85 * len(found) and count["exact"] >= 0.97 * trained
