import io
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image, ImageDraw
from support import families
from support.tiny import close

import rikugan as rk
from rikugan.model.inputs.images import read_image, sample_image

CAT = Path(__file__).parents[3] / "shared" / "media" / "cat.png"


def prober(name):
    return rk.Prober(*families.build(name))


# Gemma 4's unified model norms raw patches, so the faintest ringing moves a grey one as far as the mark does.
@pytest.mark.parametrize("name", [name for name in (*families.VISION, "vit") if name != "gemma4_unified"])
def test_a_mark_at_the_bottom_right_of_a_wide_image_lands_on_the_token_that_claims_its_pixels(name):
    p, plain = prober(name), Image.new("RGB", (192, 128), "grey")
    for module_name, weight in p.model.named_parameters():  # so that a tower passes each patch on in place
        if ("vis" in module_name or "vit" in module_name) and any(
            part in module_name for part in ("o_proj", "out_proj", "attn.proj", "projection_layer")
        ):
            weight.data.zero_()
    ask = (lambda image: image) if name == "vit" else (lambda image: rk.Prompt("a", image))
    base = p.run(ask(plain))
    layout = base.layout
    assert max(box[2] for box in layout.boxes) == pytest.approx(160 if name == "llava" else 192, abs=2)
    for x, y in ((150, 118), (38, 76), (106, 10)):
        x -= 7 * (name == "gemma4")  # whose tokens have edges just there
        marked = plain.copy()
        ImageDraw.Draw(marked).rectangle((x - 4, y - 4, x + 4, y + 4), fill="red")
        moved = (p.run(ask(marked))["blocks.0.hook_resid_pre"] - base["blocks.0.hook_resid_pre"]).norm(dim=1)
        claimed = layout.at(x, y)
        assert claimed
        for position in claimed:
            tile = layout.tiles[layout.visual.index(position)]
            same_tile = [other for other, its in zip(layout.visual, layout.tiles, strict=True) if its == tile]
            assert max(same_tile, key=lambda other: moved[other]) == position


def test_selectors_tell_text_from_image_and_text_takes_in_future_tokens():
    p, site = prober("idefics3"), "blocks.1.hook_mlp_out"
    prompt = rk.Prompt("is it red?", sample_image(), spans={"colour": "red"})
    rec = p.generate(prompt, 4, edits=[rk.Edit.zero(site, "text")])
    assert rec[site].any(1).nonzero().flatten().tolist() == list(rec.layout.visual)
    assert len(rec.read(site, "visual")) + len(rec.read(site, "text")) == rec.n_positions
    assert [rec.tokens[at] for at in rec.recipe.spans["colour"]] == ["r", "e", "d"]
    assert len(p.run(rk.Prompt("a", sample_image(), tiles=False)).layout.visual) == 4 < len(rec.layout.visual)
    blind = p.generate(prompt, 3, edits=[rk.Edit.zero("blocks.0.attn.hook_pattern", "text", keys="text")])
    pattern = blind.read("blocks.0.attn.hook_pattern", "text")
    assert set(pattern.any(0).any(0).nonzero().flatten().tolist()) == set(blind.layout.visual)
    for mistake, message in (
        (lambda: p.branch(rec, at=rec.layout.visual[3]), "cuts into the image"),
        (lambda: p.run("a", [rk.Edit.zero(site, "visual")]), "has none"),
        (lambda: p.run(prompt, [rk.Edit.zero("hook_embed", "visual")]), "hook_resid_pre"),
    ):
        with pytest.raises(rk.RikuganError, match=message):
            mistake()


def test_gemma_3s_image_tokens_look_both_ways_and_an_edit_among_them_reaches_back():
    p = prober("gemma3")
    prompt = rk.Prompt("a", sample_image())
    rec = p.generate(prompt, 3)
    first, last = rec.layout.visual[0], rec.layout.visual[-1]
    assert rec["blocks.1.attn.hook_pattern"][:, first, last].min() > 0
    edit = rk.Edit.zero("blocks.0.hook_resid_post", [last])
    close(
        p.branch(rec, edits=[edit])["blocks.3.hook_resid_post"],
        p.generate(prompt, 3, edits=[edit])["blocks.3.hook_resid_post"],
    )


def test_deepstack_additions_are_in_the_stream_and_have_their_own_site():
    rec = prober("qwen3_vl").run(rk.Prompt("a", sample_image()))
    assert [site for site in rec.sites if "deepstack" in site] == ["blocks.0.hook_deepstack", "blocks.1.hook_deepstack"]
    assert rec["blocks.0.hook_deepstack"].any(1).nonzero().flatten().tolist() == list(rec.layout.visual)
    assert torch.equal(rec["blocks.0.hook_resid_post"], rec["blocks.1.hook_resid_pre"])


@pytest.mark.parametrize("name", ["qwen2_vl", "internvl", "llava", "idefics3", "gemma3", "vit"])
def test_a_saved_folder_loads_with_its_processor(name, tmp_path):
    model, processor = families.build(name)
    model.save_pretrained(tmp_path), processor.save_pretrained(tmp_path)
    x = sample_image() if name == "vit" else rk.Prompt("a", sample_image())
    # With torchvision installed, the loaded processor resamples a little differently.
    close(rk.load(tmp_path, device="cpu").run(x).logits(-1), rk.Prober(model, processor).run(x).logits(-1), 1e-2)


def saved(image, **options):
    image.save(buffer := io.BytesIO(), **options)
    return buffer.getvalue()


def test_images_as_people_save_them_give_the_same_pixels():
    grey = sample_image().convert("L")
    clean = np.asarray(grey.convert("RGB"))
    exif = Image.Exif()
    exif[0x0112] = 6
    variants = [
        saved(grey, format="PNG"),
        saved(grey.convert("P"), format="GIF"),
        saved(grey.convert("RGBA"), format="WEBP", lossless=True),
        saved(grey.convert("RGB").convert("CMYK"), format="TIFF"),
        saved(Image.fromarray(np.asarray(grey).astype(np.uint16) * 257), format="PNG"),
        saved(grey.rotate(90, expand=True), format="PNG", exif=exif),
    ]
    for variant in variants:
        assert np.array_equal(read_image(variant), clean)
    assert read_image(saved(Image.new("RGBA", (2, 2), (0, 0, 0, 0)), format="PNG")).getpixel((0, 0)) == (255, 255, 255)


@pytest.mark.parametrize("size", [(6000, 4000), (1, 1), (3, 700), (2, 2100)])
def test_huge_and_tiny_images_work(size):
    layout = prober("vit").run(Image.new("L", size)).layout
    assert layout.boxes[-1][2:] == pytest.approx(size, rel=0.003, abs=0.5)


@pytest.mark.parametrize(
    ("image", "message"),
    [
        (saved(sample_image(), format="PNG")[:200], "truncated"),
        (b"<html>", "damaged"),
        ("missing.png", "no image missing.png"),
        (saved(Image.new("1", (15_000, 15_000)), format="PNG"), "150 million pixels"),
        ([sample_image()] * 2, "one image at a time"),
    ],
    ids=range(5),
)
def test_a_bad_image_is_explained(image, message):
    with pytest.raises(rk.PromptError, match=message):
        prober("vit").run(rk.Prompt(image=image))


def test_a_processors_output_without_tensors_and_a_malformed_message_are_explained():
    p = prober("vit")
    with pytest.raises(rk.PromptError, match="return_tensors='pt'"):
        p.run(p.processor(images=[sample_image()]))
    with pytest.raises(rk.PromptError, match="a list of parts"):
        prober("llava").run([{"role": "user", "content": ["a"]}])


@pytest.mark.slow
def test_real_vit_gives_transformers_own_top_five(real):
    p, image = real("vit"), CAT if CAT.exists() else sample_image()
    logits = p.model(**p.processor(read_image(image), return_tensors="pt")).logits[0].detach()
    rec = p.run(image)
    assert torch.equal(rec.logits(), logits)
    assert [found.token for found in rec.predictions()] == [
        p.model.config.id2label[n] for n in logits.topk(5).indices.tolist()
    ]
    assert (rec.n_frames, rec.tokens[0], rec.tokens[-1]) == (1, "[CLS]", "▦13,13")
    if CAT.exists():
        assert (rec.predictions()[0].id, round(rec.predictions()[0].prob, 3)) == (285, 0.977)


@pytest.mark.slow
def test_real_smolvlm_names_what_it_sees(real):
    question, answer = (
        ("What animal is this? Answer in one word.", "cat") if CAT.exists() else ("What colour is the circle?", "red")
    )
    rec = real("smolvlm").generate(
        rk.Prompt(question, CAT if CAT.exists() else sample_image(), tiles=False), max_tokens=10
    )
    assert answer in rec.continuation.lower()
    assert len(rec.layout.visual) == 64
