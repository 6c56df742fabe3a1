"""Names for a why's parts: what they write, the test for noise, their examples and their captions."""

import threading

import pytest
import torch
from support import families, tiny
from torch.nn.functional import cosine_similarity

import rikugan as rk
from rikugan.data import neutral
from rikugan.methods.lenses.files.lensfile import LensData
from rikugan.methods.lenses.locations import own_file
from rikugan.methods.why.naming import transport
from rikugan.methods.why.naming.inspecting import unit_readings
from rikugan.methods.why.naming.reading import _written
from rikugan.model.stamp import ModelStamp
from rikugan.views.export import replay
from rikugan.views.schema import Unit

IDS = tiny.IDS
PLANTED = {"#700", "#800", "#900"}
TEXTS = ["a quick brown fox", "jumps over the lazy dog", "pack my box with", "five dozen jugs", "how vexing", "z y x"]


def neuron(layer, index, position=8):
    return rk.WhyPart(kind="neuron", layer=layer, index=index, position=position)


def wide():
    """Wide enough for a direction to single out three tokens."""
    return tiny.llama(hidden_size=128, vocab_size=1000).cpu()


def plant(model, layer, index, turn=None, sign=1):
    """Make a neuron write the planted tokens at the last of `IDS`, or what `turn` makes into them."""
    active = rk.Prober(model).run(IDS)[f"blocks.{layer}.mlp.hook_post"][-1, index].sign()
    with torch.no_grad():
        direction = model.lm_head.weight[[700, 800, 900]].sum(0) / model.model.norm.weight
        direction = direction if turn is None else turn.T @ direction
        model.model.layers[layer].mlp.down_proj.weight[:, index] = 1e-2 * sign * active * direction
    return model


def read(p, part, **options):
    return p.why(IDS, prove=False).readings([part], **options)[part]


@pytest.fixture(scope="module")
def llama():
    return rk.Prober(tiny.llama(), tiny.tokenizer())


@pytest.fixture(scope="module")
def why(llama):
    return llama.why("the quick fox", prove=False)


@pytest.mark.parametrize("family", ["gpt_neox", "gemma2", "olmo2", "granite", "mixtral", "gpt_oss", "qwen3_5_text"])
def test_a_part_writes_what_its_removal_takes_away(family):
    p = rk.Prober(*families.build(family))
    why, rec = p.why(IDS, prove=False), p.run(IDS)
    parts = [each.part for each in (*why.report().heads[:2], *why.report().neurons[:2])]
    for part, written in zip(parts, _written(why._subject, parts, None), strict=True):
        inner = {"head": "attn.hook_z", "neuron": "mlp.hook_post", "expert": "mlp.hook_router"}[part.kind]
        edit = rk.Edit.zero(f"blocks.{part.layer}.{inner}", [part.position], **{f"{part.kind}s": [part.index]})
        site = f"blocks.{part.layer}.hook_{'attn' if part.kind == 'head' else 'mlp'}_out"
        outputs = torch.stack([rec[site][part.position], p.run(IDS, edit)[site][part.position]], 1)
        # A post-norm rescales the two outputs, so they are weighed freely.
        weights = torch.linalg.lstsq(outputs, written.direction[:, None]).solution[:, 0]
        tiny.close(outputs @ weights, written.direction, 2e-3)
        assert weights[0] > 0 > weights[1]


def test_words_follow_the_sign_and_random_weights_are_noise():
    p = rk.Prober(plant(plant(wide(), 2, 5), 2, 6, sign=-1))
    parts = [neuron(layer, index) for layer in range(3) for index in range(5, 15)]
    found = p.why(IDS, prove=False).readings(parts)
    named = found.pop(neuron(2, 5))
    assert (set(named.words), named.source, named.caption_from) == (PLANTED, "unembedding", "words")
    assert named.standout > named.threshold
    for reading in found.values():
        assert (reading.noise, reading.words, reading.caption_from) == (True, [], "prompt")
    assert {reading.source for reading in found.values()} == {"unembedding", "push"}


def test_a_push_is_what_plain_hooks_give(llama, why):
    (written,) = _written(why._subject, [neuron(0, 3, 4)], None)
    ids, seen = torch.tensor([transport.ordinary_input(llama.binding).ids], device=llama.model.device), []

    def push(module, args, stream):
        size = 0.05 * stream[0, 1:].norm(dim=-1).median() * len(seen)
        return torch.cat([stream[:, :1], stream[:, 1:] + size * written.direction.to(stream)], 1)

    blocks = llama.model.model.layers
    with blocks[0].register_forward_hook(push), blocks[2].register_forward_hook(lambda *call: seen.append(call[2][0])):
        llama.model(ids), llama.model(ids)
    (found,) = transport.pushed(llama.binding, [written], None)
    assert cosine_similarity(found, (seen[1] - seen[0])[1:].mean(0), 0) > 0.9999


def test_a_lens_serves_its_layer_and_those_just_before_as_soon_as_it_is_fitted():
    turn = torch.linalg.qr(torch.randn(128, 128, generator=torch.Generator().manual_seed(0)))[0]
    p = rk.Prober(plant(plant(wide(), 0, 5, turn), 2, 5, turn))
    assert read(p, neuron(0, 5)).noise
    (file := own_file("jacobian", p.shape)).parent.mkdir(parents=True)
    LensData("jacobian", ModelStamp.of(p.shape), {1: turn}, 1, "").write(file)
    reading = read(p, neuron(0, 5))
    assert (set(reading.words), reading.source) == (PLANTED, "jacobian")
    assert read(p, neuron(2, 5)).noise


def test_a_changed_model_is_read_afresh_and_an_earlier_why_refuses_it():
    p = rk.Prober(model := plant(wide(), 2, 5))
    why = p.why(IDS, prove=False)
    assert set(why.readings([neuron(2, 5)])[neuron(2, 5)].words) == PLANTED
    model.lm_head.weight.data[[700, 701]] = model.lm_head.weight.data[[701, 700]]
    with pytest.raises(rk.OtherModelError):
        why.readings([neuron(2, 5)])
    assert set(read(p, neuron(2, 5)).words) == {"#701", "#800", "#900"}


def test_half_precision_reads_the_same_words():
    p = rk.Prober(plant(wide(), 1, 5).bfloat16())
    assert set(read(p, neuron(1, 5)).words) == PLANTED


def test_examples_are_each_texts_extreme_on_the_side_of_the_activation(llama, why, monkeypatch):
    monkeypatch.setattr("rikugan.engine.planning.TOKENS_ON_A_CPU", 64)
    here = llama.run("the quick fox")["blocks.1.mlp.hook_post"][5]
    parts, seen = [neuron(1, int(index), 5) for index in (here.argmax(), here.argmin())], []
    with llama.model.model.layers[1].mlp.down_proj.register_forward_pre_hook(lambda _, x: seen.append(x[0][0, 1:])):
        for text in TEXTS:
            llama.model(torch.tensor([tiny.tokenizer().encode(text)], device=llama.model.device))
    for sign, (part, reading) in zip((1, -1), why.readings(parts, TEXTS).items(), strict=True):
        peaks = [(sign * x[:, part.index].detach()).max(0) for x in seen]
        best = sorted(zip(peaks, TEXTS, strict=True), key=lambda pair: -pair[0].values)[:5]
        best = [(sign * float(peak.values), f" {text}", int(peak.indices)) for peak, text in best if peak.values > 0]
        assert [x.activation for x in reading.examples] == pytest.approx([value for value, _, _ in best], rel=1e-3)
        for example, (_, text, at) in zip(reading.examples, best, strict=True):
            assert example.tokens[example.peak] == llama.run(text[1:]).tokens[at + 1]
        assert reading.examples_from == "scan"


def test_examples_far_below_the_activation_are_said_to_be_weak_and_name_nothing(llama):
    edit = rk.Edit.set("blocks.1.mlp.hook_post", 1e3, [4], neurons=[7])
    why = llama.why(llama.run("the quick fox", edit), prove=False)
    reading = why.readings([neuron(1, 7, 4)])[neuron(1, 7, 4)]
    assert reading.examples
    assert (reading.examples_weak, reading.caption) == (True, "on “e” here")


def test_only_a_selective_neuron_is_named_by_its_tokens():
    model, letters = tiny.gpt2().cpu(), tiny.tokenizer().convert_tokens_to_ids(["q", "z"])
    with torch.no_grad():  # the two letters alone carry one dimension, and neuron 0.0 reads it
        model.transformer.wte.weight[letters, 0] = 50
        mlp = model.transformer.h[0].mlp.c_fc
        mlp.weight[:, 0], mlp.bias[0] = torch.eye(32)[0] * 5 / model.transformer.h[0].ln_2.weight[0], -20
        mlp.bias[1] = 30
    why = rk.Prober(model, tiny.tokenizer()).why("the quick fox", prove=False)
    selective, dense = why.readings([neuron(0, 0, 6), neuron(0, 1, 3)], [*TEXTS, "hello there " * 30]).values()
    assert selective.caption == "on “q”, “z”"
    assert dense.examples
    assert dense.caption_from in ("usual", "prompt")


def test_the_packages_text_is_scanned_once_and_as_any_corpus_would_be(llama, why):
    parts, steps = [neuron(2, 9, 3), rk.WhyPart(kind="head", layer=0, index=1, position=6)], []
    first = why.readings(parts)
    assert why.readings(parts, progress=steps.append) == first
    assert "examples" not in {step.detail for step in steps}
    for part, reading in why.readings(parts, [neutral.varied_text()]).items():
        assert [x.tokens for x in reading.examples] == [x.tokens for x in first[part].examples]


def test_an_index_gives_the_examples_and_its_label_the_caption(llama, why, tmp_path):
    index = llama.index("blocks.1.mlp.hook_post", TEXTS, out=tmp_path / "index", progress=False)
    part = neuron(1, int(llama.run("the quick fox")["blocks.1.mlp.hook_post"][5].argmin()), 5)
    index.label(part.index, "foxes")
    reading = why.readings([part], folders=tmp_path)[part]
    assert (reading.caption, reading.examples_from) == ("foxes", "index")
    assert reading.examples[0].activation == index.unit(part.index).minimum
    assert why.readings([part], TEXTS[:2], folders=tmp_path)[part].label == "foxes"


def test_a_graph_is_named_and_keeps_its_names_in_a_file(why, tmp_path):
    graph = why.graph(8).named()
    assert str(graph.call).endswith(".graph(nodes=8).named()")
    for node in graph.nodes:
        assert (node.reading is None) == (node.part.kind in ("token", "answer"))
        assert node.reading is None or node.reading.caption or node.part.kind == "head"
    again = rk.WhyGraph.from_report(why.report(graph.diagram))
    assert again.nodes == graph.nodes
    with pytest.raises(rk.DetachedError, match="its names need its model"):
        again.named()


def test_a_classifier_has_no_examples_and_few_classes_never_stand_out():
    p = rk.Prober(*families.build("vit"))
    readings = p.why(neutral.images(1)[0], prove=False).readings().values()
    assert {(x.noise, x.examples_from) for x in readings} == {(True, None)}


def test_bad_parts_and_cancelling(why):
    with pytest.raises(rk.ArgumentError, match="neuron 48"):
        why.readings([neuron(1, 48)])
    with pytest.raises(rk.ArgumentError, match="position 99"):
        why.readings([neuron(1, 4, 99)])
    with pytest.raises(rk.ArgumentError, match="WhyPart"):
        why.readings("neuron 1.4@2")
    cancel = threading.Event()
    with pytest.raises(rk.CancelledError):
        why.readings(corpus=TEXTS, cancel=cancel, progress=lambda step: step.detail == "examples" and cancel.set())


def test_the_inspector_and_a_replay_have_the_words_unless_an_edit_overrides_them():
    p = rk.Prober(plant(wide(), 2, 5))
    unit = Unit(kind="neuron", layer=2, index=5)
    assert set(unit_readings(p.run(IDS), [unit])[0].words) == PLANTED
    assert unit_readings(p.run(IDS, rk.Edit.skip(2)), [unit])[0].source is None
    linked = replay.build(rec := p.run(IDS), 10**6).connections
    assert [each.reading for each in linked] == unit_readings(rec, [each.unit for each in linked])
    assert all(each.reading.source for each in linked)


@pytest.mark.slow
def test_smollm2_names_the_neuron_that_knows_the_tower_is_french(smollm2):
    why = smollm2.why("The Eiffel Tower stands in the city of", prove=False)
    french, city, last = why.readings([neuron(13, 1033, 2), neuron(22, 916), neuron(29, 238)], examples=False).values()
    assert (french.source, french.caption) == ("jacobian", "French, France, Paris")
    assert {"city", "metropolis"} <= set(city.words)
    assert "City" not in city.words
    assert last.noise
