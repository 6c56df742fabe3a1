"""A why's proof is the same on any placement of the model, and brings only candidates and numbers to the host."""

import pytest
from support import tiny

import rikugan as rk

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def expected():
    return rk.Prober(tiny.llama().cpu(), tiny.tokenizer()).why(tiny.IDS[:4])


def test_a_proof_holds_on_every_placement(place, placement, expected):
    p = rk.Prober(place(tiny.llama()), tiny.tokenizer())
    why = p.why(tiny.IDS[:4])
    without = p.run(tiny.IDS[:4], edits=why.edits).logits(-1).softmax(-1)[why.metadata["target_id"]]
    assert why.metadata["prob_without"] == pytest.approx(float(without), rel=1e-3)
    assert why.metadata["prob_without"] <= why.metadata["prob"] / 10
    if placement != "offloaded":  # there no plain gradient is taken
        assert why.culprits == expected.culprits
        assert why.proof.random_probs == pytest.approx(expected.proof.random_probs, rel=1e-3)
        assert why.proof.unrelated_kl == pytest.approx(expected.proof.unrelated_kl, rel=1e-3)


def test_a_proof_of_a_long_prompt_leaves_the_activations_on_the_device(device, counting):
    p = rk.Prober(tiny.llama(intermediate_size=512, max_position_embeddings=256).to(device), tiny.tokenizer())
    scored = p.why([3 + n * 7 % 290 for n in range(200)], prove=False)
    with counting() as n:
        assert scored.prove().proof.found
    assert n.d2h_bytes < scored["neuron"].nbytes / 4
