"""Text encoders give on each placement what they give on the CPU."""

import pytest
from support import encoders
from support.tiny import close

import rikugan as rk
from rikugan.views.inspector import inspect
from rikugan.views.schema import Unit

TEXTS = ["the [MASK] sat on the mat", "a [MASK] flew"]


@pytest.mark.slow
@pytest.mark.parametrize(("model_type", "task"), [("bert", "fill-mask"), ("modernbert", "embed")])
def test_an_encoder_gives_what_it_does_on_the_cpu(place, model_type, task):
    metric = rk.Similarity("a cat") if task == "embed" else rk.LogitDiff("cat", "dog")

    def results(p):
        rec = p.run(TEXTS[0])
        promoted = inspect(rec, Unit(kind="neuron", layer=1, index=3)).connections.promoted
        return [
            rec.logits(),
            p.grad(TEXTS, metric, "blocks.1.hook_resid_mid")["blocks.1.hook_resid_mid"],
            p.causal.ablate(layers=[1]).run(TEXTS, metric)["score"],
            p.why(TEXTS[0], prove=False)["token"],
            rec.logits().new_tensor([each.effect for each in promoted]),
        ]

    model, tokenizer = encoders.build(model_type, task)
    expected = results(rk.Prober(model.cpu(), tokenizer))
    for found, own in zip(results(rk.Prober(place(model), tokenizer)), expected, strict=True):
        close(found, own, 2e-3)
