import base64
import io

import pytest
import torch
from PIL import Image, ImageDraw
from support import families
from support.tiny import close

import rikugan as rk

WIDE, TALL = rk.sample_image(), rk.sample_image().rotate(90, expand=True).resize((60, 120))
OTHERS = [
    pytest.param(name, marks=pytest.mark.slow)
    for name in families.VISION
    if name not in ("idefics3", "smolvlm", "llava")
]
STREAM = "blocks.0.hook_resid_pre"


@pytest.fixture(scope="module")
def p():
    return rk.Prober(*families.build("idefics3"))


def turn(role, *parts):
    content = [{"type": "text", "text": x} if isinstance(x, str) else {"type": "image", "image": x} for x in parts]
    return {"role": role, "content": content}


@pytest.mark.parametrize("name", ["idefics3", *OTHERS])
def test_two_images_give_the_models_own_logits_and_each_has_its_own_tokens(name):
    model, processor = families.build(name)
    p = rk.Prober(model, processor)
    rec = p.run(rk.Prompt("which?", [WIDE, TALL]))
    text = processor.apply_chat_template([turn("user", WIDE, TALL, "which?")], tokenize=False)
    with torch.no_grad():
        close(rec.logits(-1), model(**processor(images=[WIDE, TALL], text=[text], return_tensors="pt")).logits[0, -1])
    for number, image in enumerate((WIDE, TALL)):
        own, alone = rec.layout.images[number], p.run(rk.Prompt("which?", image))
        assert (own.boxes, own.image_size) == (alone.layout.boxes, image.size)
        close(rec.read(STREAM, f"image{number}"), alone.read(STREAM, "image0"))
        assert all(rec.tokens[at].startswith(f"▦{number}/") for at in own.visual)
        assert {rec.layout.image_of(at) for at in rec.layout.at(30, 40, number)} == {number}


def test_images_in_any_turn_keep_their_order_spans_and_files(p, tmp_path):
    buffer = io.BytesIO()
    TALL.save(buffer, "PNG")
    address = "data:image/png;base64," + base64.b64encode(buffer.getvalue()).decode()
    last = {
        "role": "user",
        "content": [{"type": "image_url", "image_url": {"url": address}}, {"type": "text", "text": "now"}],
    }
    messages = [turn("user", "see", WIDE), {"role": "assistant", "content": "ball"}, last]
    rec = p.chat(messages, 2)
    assert [image.image_size for image in rec.layout.images] == [WIDE.size, TALL.size]
    said = rec.recipe.spans["last_message"]
    assert set(said) > set(rec.layout.images[1].visual)
    assert [rec.tokens[at] for at in (said[0] - 1, *said[-3:])] == [":", "n", "o", "w"]
    marked = p.run(rk.Prompt(messages, spans={"a": "see", "b": "ball", "c": "now"}))
    assert ["".join(marked.tokens[at] for at in marked.recipe.spans[x]) for x in "abc"] == ["see", "ball", "now"]
    longer = [*messages, p.reply(rec), turn("user", "more")]
    again = p.chat(longer, 1, after=rec)
    assert again.recipe.reused > rec.layout.visual[-1]
    close(again.logits(-1), p.chat(longer, 1).logits(-1))
    rec.save(tmp_path / "a.rikugan")
    assert rk.Recording.load(tmp_path / "a.rikugan").layout == rec.layout
    assert messages[0]["content"][1]["image"] is WIDE
    for mistake, message in (
        (rk.Prompt("<image> and", [WIDE, TALL]), "once for each of its 2"),
        (rk.Prompt([turn("user", None, None)], WIDE), "places for 2 images"),
        (rk.Prompt("a", [WIDE, "absent.png"]), "Image 1: There is no image"),
        ([turn("user", "a") | {"content": [{"type": "image", "url": "https://example.invalid/a.png"}]}], "downloaded"),
    ):
        with pytest.raises(rk.PromptError, match=message):
            p.run(mistake)


def test_regions_say_which_image_and_figures_paint_them_side_by_side(p):
    marked = TALL.copy()
    ImageDraw.Draw(marked).rectangle((0, 0, 60, 120), fill="blue")
    x, metric = rk.Prompt("a", [WIDE, marked], tiles=False), rk.Logit(40)
    found, rec = p.causal.regions(across=2).run(x, metric, progress=False), p.run(x)
    facts = found.metadata
    assert facts["region_images"] == [0] * 4 + [1] * 4
    assert facts["boxes"][-1] == pytest.approx([30, 60, 60, 120], abs=1)
    blurred = rk.Edit.set(STREAM, rec.read(STREAM, "image1").mean(0), facts["region_positions"][-1])
    close(found["score"][0, -1], p.run(x, blurred).logits(-1)[40])
    sheet = Image.open(io.BytesIO(base64.b64decode(facts["image"]["preview"]))).resize(facts["image"]["size"])
    colours = [sheet.getpixel(((a + c) // 2, (b + d) // 2)) for a, b, c, d in facts["sheet_boxes"]]
    assert [blue > 240 and red < 20 for red, _, blue in colours] == [False] * 4 + [True] * 4
    assert p.causal.regions().answers([turn("user", WIDE, "a", TALL)], 2, progress=False).metadata["image"]["frames"]


def test_two_prompts_with_several_images_are_patched_position_by_position(p):
    clean, corrupt = (rk.Prompt("a", [WIDE, last], tiles=False) for last in (TALL, WIDE))
    found, rec = p.causal.patch("resid_pre").run(clean, corrupt, rk.Logit(40), progress=False), p.run(clean)
    moved = found["effect"][0, 0].abs() > 1e-5
    assert moved.nonzero().flatten().tolist() == list(rec.layout.images[1].visual)


def test_a_token_between_two_images_has_the_why_of_the_text_up_to_it(p):
    rec = p.run(rk.Prompt([turn("user", WIDE, "ab", TALL, "which?")], tiles=False))
    first, second = rec.layout.images
    at = first.visual[-1] + 2
    alone = p.run(rk.Prompt([turn("user", WIDE, "ab")], tiles=False))
    assert alone.token_ids[: at + 1] == rec.token_ids[: at + 1]
    found, expected = p.why(rec, position=at), p.why(alone, position=at, prove=False)
    close(found["neuron"][:, : at + 1], expected["neuron"])
    close(found["token"][: at + 1], expected["token"])
    assert not found["token"][at + 1 :].any()
    without = p.rerun(rec, found.edits).logits(at).softmax(-1)[found.metadata["target_id"]]
    assert found.metadata["prob_without"] == pytest.approx(float(without), rel=1e-3)
    assert max(part.position for part in found.culprits) <= at
    assert found.graph(nodes=4) is not None
    assert p.why(rec, position=0, prove=False).metadata["prob"] == pytest.approx(rec.predictions(0)[0].prob, rel=1e-3)
    with pytest.raises(rk.RikuganError, match="read whole"):
        p.why(rec, position=second.visual[0])
    with pytest.raises(rk.RikuganError, match="An image comes later"):
        p.why(rec, [5, 6], position=at)
