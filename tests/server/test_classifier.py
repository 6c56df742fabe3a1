import pytest
import torch
from support import families, tiny
from support.serving import serving

import rikugan as rk
from rikugan.data import neutral
from rikugan.model.inputs.images import sample_image

SITE = "blocks.1.attn.hook_z"


@pytest.fixture(scope="module")
def vit():
    return rk.Prober(*families.build("vit"))


@pytest.mark.slow
def test_a_classifiers_parts_are_set_to_their_mean_or_resampled_over_neutral_images(vit):
    seen = torch.stack([vit.run(image)[SITE][:, 1] for image in neutral.images()])
    assert (seen[0] - seen[1]).abs().max() > 1e-2

    def ablated(http, mode, **edit):
        answer = http.post("/probe/ablation", json={"edit": edit, "mode": mode})
        assert answer.status_code == 200, answer.text
        return vit.run(sample_image(), list(map(rk.Edit.from_dict, answer.json())))

    with serving(vit) as http:
        mean, drawn = (
            ablated(http, mode, site=SITE, op="zero", heads=[1])[SITE][:, 1] for mode in ("mean", "resample")
        )
        for mode in ("mean", "resample"):
            ablated(http, mode, site="blocks.2", op="skip")
            ablated(http, mode, site="blocks.2.mlp.hook_post", op="zero", neurons=[3], positions=[0])
    tiny.close(mean[0], seen[:, 0].mean(0))
    tiny.close(mean[1:], seen[:, 1:].mean((0, 1)).expand_as(mean[1:]))
    assert any(torch.allclose(drawn, one, atol=1e-5) for one in seen)


def test_a_sweep_of_mean_ablations_names_its_reference(vit):
    found = vit.causal.ablate(mode="mean").run(sample_image(), rk.ClassScore(1))
    assert found.metadata["reference"] == "neutral images"
