from pathlib import Path

import numpy as np
import pytest
import torch
from matplotlib.backends.backend_agg import FigureCanvasAgg
from PIL import Image, ImageDraw
from support import families
from support.tiny import close

import rikugan as rk
from rikugan.plots.overlay import paint_regions

MEDIA = Path(__file__).parents[3] / "shared" / "media"


def brightness(figure, points):
    """For each overlay panel, as rendered at the points of the image."""
    canvas = FigureCanvasAgg(figure)
    canvas.draw()
    pixels = np.asarray(canvas.buffer_rgba())[::-1, :, :3].sum(-1)
    panels = [plot for plot in figure.axes if plot.images and plot.collections]
    return [[pixels[int(y), int(x)] for x, y in plot.transData.transform(points)] for plot in panels]


@pytest.mark.parametrize(("name", "n_panels"), [("idefics3", 2), ("internvl", 2), ("qwen2_vl", 1), ("vit", 1)])
def test_an_object_at_the_bottom_right_of_a_wide_tiled_image_is_painted_there(name, n_panels, tmp_path):
    p, plain = rk.Prober(*families.build(name)), Image.new("RGB", (192, 128), "grey")
    for path, weight in p.model.named_parameters():  # so that a tower passes each patch on in place
        if "vis" in path and any(part in path for part in ("out_proj", "attn.proj", "projection_layer")):
            weight.data.zero_()
    marked = plain.copy()
    ImageDraw.Draw(marked).rectangle((176, 112, 188, 124), fill="red")
    before, after = (image if name == "vit" else rk.Prompt("a", image) for image in (plain, marked))
    p.attention.rollout().run(after).save(tmp_path)
    result = rk.ProbeResult.load(tmp_path)
    moved = (p.run(after)["blocks.0.hook_resid_pre"] - p.run(before)["blocks.0.hook_resid_pre"]).norm(dim=1)
    result.tensors["map"] = (moved > 1e-3).float()
    elsewhere = [(x, y) for x in (10, 70) for y in (10, 50, 118)] + [(182, 10)]
    panels = brightness(result.plot(), [(170, 108), *elsewhere])
    assert len(panels) == n_panels
    assert all(there > 400 > 200 > max(others) for there, *others in panels)


def test_a_planted_sink_is_listed_marked_and_kept_out_of_the_colour_range():
    p, sink = rk.Prober(*families.build("vit")), 12
    attention, image = p.binding.parts.blocks[1].attn.module, Image.new("RGB", (192, 128), "grey")

    def at_sink(change):
        return lambda _, __, out: torch.where(torch.arange(17)[:, None] == sink, change(out), out)

    assert p.attention.rollout().run(image).metadata["sinks"] == []
    p.binding.parts.blocks[0].whole.module.register_forward_hook(at_sink(lambda stream: 50 * stream))
    attention.q_proj.register_forward_hook(lambda _, __, out: torch.ones_like(out))
    assert p.attention.rollout().run(image).metadata["sinks"] == []  # large, but not yet attended to
    attention.k_proj.register_forward_hook(at_sink(lambda key: key + 5))
    result = p.attention.profile([1]).run(image)
    assert result.metadata["sinks"] == result.metadata["image"]["sinks"] == [sink]
    assert result["mass"][0, :, result.labels["group"].index("sinks")].min() > 0.9
    figure = result.plot("map")
    assert figure.axes[1].lines[0].get_xydata()[0] == pytest.approx([168, 80], abs=1)
    assert figure.axes[-1].get_ylim()[1] < 0.1 < result["map"][sink]

    centres = torch.tensor([[24 + 48 * column, 16 + 32 * row] for row in range(4) for column in range(4)]).float()
    close(result["pixel_distance"][0], (centres - centres[sink - 1]).norm(dim=1).mean().expand(2), 1e-2)

    regions = paint_regions(result.metadata["image"], [(0, 0, 96, 128), (96, 0, 192, 128)], [-1, torch.nan], "effect")
    assert regions.axes[-1].get_ylim() == (-1, 1)
    assert regions.axes[1].lines


def test_a_patch_on_which_later_text_parks_its_attention_is_a_sink():
    p, prompt = rk.Prober(*families.build("llava")), rk.Prompt("abcdef", Image.new("RGB", (64, 64), "grey"))
    plain = p.attention.rollout().run(prompt).metadata["image"]
    assert plain["sinks"] == []
    p.model.config.get_text_config().sliding_window = None
    patch, at = plain["positions"][5], torch.arange(len(p.run(prompt).tokens))[:, None]
    slowest = (torch.arange(64) % 16 == 7).float()  # a coordinate that hardly rotates
    for block in p.binding.parts.blocks:
        block.q_proj.module.register_forward_hook(lambda _, __, out: slowest.expand_as(out).clone())
        block.k_proj.module.register_forward_hook(lambda _, __, out: (20 * slowest[:32] * (at == patch))[None])
    assert p.attention.rollout().run(prompt).metadata["image"]["sinks"] == [patch]


@pytest.mark.skipif(not MEDIA.exists(), reason="needs the shared photographs")
@pytest.mark.slow
def test_vits_relevance_and_dtd_follow_the_class_asked_for(real):
    p, both = real("google/vit-base-patch16-224"), Image.new("RGB", (900, 300))
    for left, name in ((0, "cat"), (450, "coffee")):
        both.paste(Image.open(MEDIA / f"{name}.png").resize((450, 300)), (left, 0))
    for method, least in ((p.attention.relevance(), 0.6), (p.attention.dtd(), 0.8)):
        found = method.run([both, both], [rk.ClassScore(285), rk.ClassScore(967)])
        image = found.metadata["examples"][0]["image"]
        on_cat = torch.tensor(image["boxes"])[:, 2] < 451
        is_sink = torch.isin(torch.tensor(image["positions"]), torch.tensor(image["sinks"]))
        for values, side in zip(found["map"][:, image["positions"]], (on_cat, ~on_cat), strict=True):
            assert values[side].sum() / values.sum() > least
            assert side[values.masked_fill(is_sink, 0).topk(5).indices].all()
        assert 4 <= len(image["sinks"]) <= 12
