import pytest
import torch
from PIL import ImageDraw
from support import image_encoders
from support.tiny import close

import rikugan as rk

IMAGE, OTHER = rk.sample_image(), rk.sample_image().rotate(180)
EVERY = ["registers", *(pytest.param(x, marks=pytest.mark.slow) for x in image_encoders.MODELS if x != "registers")]


def own_output(model, pixels, **options):
    with torch.no_grad():
        found = getattr(model, "get_image_features", model)(pixel_values=pixels, **options)
    if name := next((name for name in ("logits", "image_embeds", "pooler_output") if name in found), None):
        return found, found[name][0]
    stream = found.last_hidden_state[0]
    return found, stream.mean(0) if model.config.model_type == "ijepa" else stream[0]


@pytest.mark.parametrize("name", EVERY)
def test_an_image_encoder_gives_its_own_streams_and_output_and_knows_its_patches(name, tmp_path):
    model, processor = image_encoders.build(name)
    model.save_pretrained(tmp_path), processor.save_pretrained(tmp_path)
    p = rk.load(tmp_path)
    rec = p.run(IMAGE)
    found, output = own_output(model, rec.recipe.media.inputs["pixel_values"], output_hidden_states=True)
    close(rec.logits(), output)
    close(rec["blocks.1.hook_resid_post"], found.hidden_states[2][0])
    leading = {"reg": ["[CLS]", "[REG0]", "[REG1]"], "dei": ["[CLS]", "[DIST]"], "sig": [], "ije": []}
    leading = leading.get(name[:3], ["[CLS]"])
    assert rec.tokens[:-15] == [*leading, "▦0,0"]
    if name in ("beit", "msn", "ijepa"):  # their blocks are those of a classifier here
        return
    assert [row for row in p.check().rows if not row.ok] == []
    marked = IMAGE.copy()
    ImageDraw.Draw(marked).rectangle((42, 8, 48, 14), fill="black")
    moved = (p.run(marked)["blocks.0.hook_resid_pre"] - rec["blocks.0.hook_resid_pre"]).norm(dim=1)
    assert [int(moved.argmax())] == rec.layout.at(45, 11)
    close(p.run(IMAGE, lean=True)["blocks.2.mlp.hook_post"], rec["blocks.2.mlp.hook_post"])
    why = p.why(IMAGE, None if "classes" in name else OTHER, prove=name == "siglip", progress=False)
    if name.startswith("data2vec"):  # it has no patterns
        assert p.causal.regions(2).run(IMAGE).plot() is not None
    assert why["token"].shape == (len(rec.tokens),)
    assert not [notice for notice in why.metadata.get("notices", ()) if "rule" in notice]


@pytest.mark.parametrize("name", ["clip", pytest.param("siglip", marks=pytest.mark.slow)])
def test_texts_are_compared_through_the_models_own_text_tower(name, tmp_path):
    model, processor = image_encoders.build(name)
    p, labels = rk.Prober(model, processor), ["a cat", "a ball", "sky"]
    padding = {"padding": "max_length", "max_length": 32} if name == "siglip" else {"padding": True}
    given = processor(text=labels, images=[IMAGE], return_tensors="pt", **padding)
    with torch.no_grad():
        own = model(input_ids=given["input_ids"], pixel_values=given["pixel_values"])
    cosine = own.text_embeds[1] @ own.image_embeds[0]
    close(p.grad(IMAGE, rk.Similarity("a ball"), "hook_resid_pre")["score"], cosine)
    IMAGE.save(tmp_path / "a.png")
    close(p.grad(IMAGE, rk.Similarity(str(tmp_path / "a.png")), "hook_resid_pre")["score"], torch.tensor(1.0))

    classifier = p.zero_shot(labels, "{}")
    rec, logits = classifier.run(IMAGE), own.logits_per_image[0]
    close(rec.logits(), logits)
    top = rec.predictions()[0]
    assert top.token == labels[logits.argmax()]
    assert top.prob == pytest.approx(
        float((logits.sigmoid() if name == "siglip" else logits.softmax(0)).max()), rel=1e-3
    )
    assert classifier.why(IMAGE, "a ball", prove=False, progress=False).metadata["target_id"] == 1
    assert classifier.shape.fingerprint != p.zero_shot(labels).shape.fingerprint
    with pytest.raises(rk.PromptError, match="reads at most 32"):
        p.grad(IMAGE, rk.Similarity("a" * 40), "hook_resid_pre")


def test_beits_gains_and_its_bias_by_rows_and_columns_are_the_models_own(tmp_path):
    model, processor = image_encoders.build("beit, classes")
    model.set_attn_implementation("eager")
    p, block = rk.Prober(model, processor), model.beit.layers[1]
    p.run(IMAGE).save(tmp_path / "a.rec")
    rec = rk.Recording.load(tmp_path / "a.rec")
    pixels, seen = rec.recipe.media.inputs["pixel_values"], []
    with block.mlp.register_forward_hook(lambda *call: seen.append(call[2][0])):
        found, _ = own_output(model, pixels, output_attentions=True)
    close(rec["blocks.1.attn.hook_pattern"], found.attentions[1][0])
    close(rec["blocks.1.hook_mlp_out"], seen[0] * block.lambda_2.detach())
    with block.mlp.register_forward_hook(lambda *call: call[2] * 0):
        close(p.run(IMAGE, rk.Edit.zero("blocks.1.hook_mlp_out")).logits(), own_output(model, pixels)[1])
    with block.attention.o_proj.register_forward_pre_hook(lambda _, args: args[0] * (torch.arange(16) < 8)):
        expected = own_output(model, pixels)[1]
    close(p.causal.ablate(layers=[1]).run(IMAGE, rk.Logit(3))["score"][0, 0, 1], expected[3])


def test_dinov2_takes_any_size_and_no_text():
    model, _ = image_encoders.build("registers")
    p, pixels = rk.Prober(model), torch.randn(1, 3, 12, 20)
    rec = p.run({"pixel_values": pixels})
    close(rec.embedding, own_output(model, pixels)[1])
    assert rec.layout.visual == tuple(range(3, 18))
    with pytest.raises(rk.PromptError, match="no text tower"):
        p.grad(pixels, rk.Similarity("a cat"), "hook_resid_pre")


@pytest.mark.slow
def test_dinov2_small_has_the_streams_that_plain_hooks_see():
    p, seen = rk.load("facebook/dinov2-small"), []
    rec = p.run(IMAGE, rk.Edit.zero("blocks.5.attn.hook_z", heads=[2]))
    hooks = [
        block.register_forward_hook(lambda _, args, output: seen.append(output[0])) for block in p.model.encoder.layer
    ]
    ablate = lambda _, args: args[0].index_fill(-1, torch.arange(128, 192), 0)  # noqa: E731
    hooks.append(p.model.encoder.layer[5].attention.o_proj.register_forward_pre_hook(ablate))
    _, embedding = own_output(p.model, p.processor(IMAGE, return_tensors="pt")["pixel_values"])
    for hook in hooks:
        hook.remove()
    for layer, stream in enumerate(seen):
        close(rec[f"blocks.{layer}.hook_resid_post"], stream)
    close(rec.embedding, embedding)
    assert (len(seen), rec.tokens[-1]) == (12, "▦15,15")


@pytest.mark.slow
def test_a_head_that_reads_the_class_token_beside_the_patches_has_circuits_a_lens_and_views(tmp_path):
    p, metric = rk.Prober(*image_encoders.build("registers, classes")), rk.ClassScore("cup")
    rec = p.run(IMAGE)
    circuit = p.causal.eap_ig(2).discover(IMAGE, OTHER, metric, held_out=0, progress=False)
    assert float(circuit["faithfulness"].flatten()[-1]) == pytest.approx(1, abs=1e-3)
    last = rec["blocks.2.hook_resid_post"][5]
    with torch.no_grad():
        close(
            p.binding.decode(last[None])[0], p.model.classifier(p.model.dinov2_with_registers.layernorm(last).repeat(2))
        )
    assert rec.to_html(tmp_path / "a.html") is not None
