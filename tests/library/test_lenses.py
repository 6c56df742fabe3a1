"""Readouts, against references computed elsewhere and against the arithmetic written out."""

import json
import warnings
from pathlib import Path

import pytest
import torch
from support import families, tiny
from support.tiny import IDS, close

import rikugan as rk
from rikugan.methods.lenses import live, locations, words
from rikugan.methods.lenses.base import largest
from rikugan.model.inputs.images import sample_image

DATA = Path(__file__).parents[1] / "data"
SHARED = Path(__file__).parents[3] / "shared"
TOWER = [{"role": "user", "content": "What is the capital of the country where the Eiffel Tower stands?"}]


@pytest.mark.parametrize("name", ["gpt2", "smollm2"])
def test_the_logit_lens_agrees_with_the_reference(name, request):
    p = request.getfixturevalue(name)
    for case in json.loads((DATA / f"{name}_basics.json").read_text())["prompts"]:
        found = p.lens.logit().run(case["prompt"])
        ids, probs = zip(*case["logit_lens"], strict=True)
        assert found["top_ids"][:, -1, 0].tolist() == list(ids)
        assert found["top_probs"][:, -1, 0].tolist() == pytest.approx(probs, abs=1e-4)


@pytest.mark.slow
def test_the_jacobian_fit_and_readout_agree_with_the_reference(gpt2):
    reference = json.loads((DATA / "gpt2_jacobian.json").read_text())
    lens = gpt2.lens.jacobian(layers=[9, 10]).fit(rk.Corpus(reference["fit_prompts"], bos=False))
    found = lens.run(reference["read_prompt"])
    for row, (layer, expected) in enumerate(reference["layers"].items()):
        matrix = lens.matrices[int(layer)]
        assert [matrix.norm(), matrix.trace()] == pytest.approx([expected["frobenius"], expected["trace"]], rel=1e-5)
        assert matrix[0, :4].tolist() == pytest.approx(expected["row0_first4"], abs=1e-5)
        assert matrix[:4, 0].tolist() == pytest.approx(expected["col0_first4"], abs=1e-5)
        assert found["top_ids"][row, -1].tolist() == expected["top5_ids"]
        assert found["top_probs"][row, -1].tolist() == pytest.approx(expected["top5_probs"], abs=1e-4)


@pytest.mark.parametrize("name", families.ALL)
def test_the_last_row_is_the_models_own_output(name):
    p = rk.Prober(*families.build(name))
    x = sample_image() if name == "vit" else rk.Prompt("what?", sample_image()) if name in families.VISION else IDS
    rec, position = p.run(x), 0 if name == "vit" else -1
    close(p.lens.logit().logits(rec, position)[-1, 0], rec.logits(position))


@pytest.mark.parametrize("name", families.LANGUAGE)
def test_the_jacobian_is_the_formula_and_the_live_path_is_the_uncached_one(name):
    p = rk.Prober(*families.build(name))
    lens, valid = p.lens.jacobian(layers=[0, 2]).fit([IDS], skip_first=3), slice(3, len(IDS) - 1)
    for layer in (0, 2):
        seen = {}

        def last_stream(shift, layer=layer, seen=seen):
            blocks = p.binding.parts
            before = blocks.blocks[layer + 1].whole.module.register_forward_pre_hook(
                lambda _, a: (a[0] + shift, *a[1:])
            )
            with before, blocks.final_norm.module.register_forward_pre_hook(lambda _, a: seen.update(z=a[0])):
                p.model(torch.tensor([IDS]), use_cache=False)
            return seen["z"][0, valid].sum(0)

        whole = torch.autograd.functional.jacobian(last_stream, torch.zeros(len(IDS), 32))
        close(lens.matrices[layer], whole[:, valid].mean(1), 1e-3)
    steps = list(lens.stream(IDS, max_tokens=10))
    uncached = lens.run(steps[-1].recording.token_ids[:-1])
    close(torch.stack([step.top_probs for step in steps], 1), uncached["top_probs"])


def test_a_soft_cap_is_applied_and_a_scaled_stream_reads_the_same():
    p = rk.Prober(*families.build("gemma2"))
    lens = p.lens.logit(layers=[0])
    logits = lens.logits(p.run(IDS))
    assert 0.9 < logits.abs().max() <= 1
    close(lens.logits(p.run(IDS, rk.Edit.scale("blocks.0.hook_resid_post", 100))), logits)


def test_a_list_gets_an_example_axis_and_each_row_equals_its_solo_run(p, tmp_path):
    lens = p.lens.logit(layers=[2, 0], top_k=3)
    both, short = lens.run([IDS, IDS[:2]], track=[7, 9]), lens.run(IDS[:2], track=[7, 9])
    assert both.axes["top_ids"] == ("example", "layer", "pos", "k")
    assert torch.equal(both["top_probs"][1, :, :2], short["top_probs"])
    assert both["position"][1].tolist() == [0, 1, *[-1] * 7]
    assert both["top_probs"][1, :, 2:].isnan().all()
    order = lens.logits(p.run(IDS[:2])).argsort(-1, descending=True)
    assert torch.equal(short["rank"][..., 1], (order == 9).int().argmax(-1) + 1)
    assert short.top(1)[0]["top_probs"] == short["top_probs"].max()
    both.save(tmp_path)
    assert rk.ProbeResult.load(tmp_path).plot(example=1).axes[0].images[0].get_array().shape == (2, 2)


def test_figures_show_words_as_text_and_ranks_by_depth(gpt2):
    found = gpt2.lens.logit().run("It costs $5 or $_", track=" the")
    figure = found.plot()
    figure.draw_without_rendering()
    assert figure.axes[0].texts[-1].get_text() == gpt2.run("It costs $5 or $_").predictions()[0].token.replace(" ", "␣")
    assert found.plot("rank", position=2).axes[0].lines[0].get_ydata().tolist() == found["rank"][:, 2, 0].tolist()
    with pytest.raises(rk.ArgumentError, match="no option count="):
        found.plot(count=3)


def test_the_embedding_lens_gives_cosines(llama):
    found = llama.lens.embed(layers=[1], tokens=[4]).run(IDS)
    table = llama.model.get_input_embeddings().weight.detach()
    expected = torch.cosine_similarity(llama.run(IDS)["blocks.1.hook_resid_post"][4], table).topk(5)
    assert found["top_ids"][0, 0].tolist() == expected.indices.tolist()
    close(found["top_cosines"][0, 0], expected.values)


def test_a_patchscope_is_the_target_run_with_the_stream_put_in(p):
    target, stream = [9, 8, 7, 6], p.run(IDS)["blocks.1.hook_resid_post"]
    scope = p.lens.patchscope(layers=[1], tokens=[2, 5], target=target, at=2, target_layer=0)
    edit = rk.Edit.set("blocks.0.hook_resid_post", stream[5], [2])
    close(scope.run(IDS)["top_probs"][0, 1], p.run(target, edit).logits(-1).softmax(-1).topk(5).values)
    assert scope.decode(IDS, 5, 4) == {1: p.generate(target, 4, edits=edit).continuation}


def test_a_half_precision_stream_does_not_round_the_lens_for_later_ones(llama):
    lens, stream = llama.lens.jacobian(layers=[0]).fit([IDS], skip_first=1), torch.ones(1, 32)
    lens.transport(stream.bfloat16(), 0)
    assert torch.equal(lens.transport(stream, 0), stream @ lens.matrices[0].T)


def test_nan_is_never_given_a_word(llama):
    with pytest.warns(rk.RikuganWarning, match="not finite"):
        found = llama.lens.logit().run(IDS, rk.Edit.fn("blocks.1.hook_resid_post", lambda x: x * torch.nan))
    assert found["top_ids"][0].min() >= 0
    assert found["top_ids"][1:].unique().tolist() == found["rank"][1:].unique().tolist() == [-1]


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda p: p.lens.logit(layers=[3]), "no layer 3"),
        (lambda p: p.lens.logit(layers=[2, -1]), "one layer twice"),
        (lambda p: p.lens.logit(top_k=0), "at least 1"),
        (lambda p: p.lens.logit(tokens=[9]).run(IDS), "no position 9"),
        (lambda p: p.lens.logit().run(IDS, track="xyz"), "must be one token"),
        (lambda p: p.lens.jacobian().run(IDS), "no matrices yet"),
        (lambda p: p.lens.jacobian().fit(["too short"]), "needs at least 18"),
        (lambda p: p.lens.jacobian().load(), "No Jacobian lens is published"),
        (lambda p: p.lens.tuned().load(), "no tuned lens"),
    ],
)
def test_mistakes_are_named(llama, call, message):
    with pytest.raises(rk.RikuganError, match=message):
        call(llama)


@pytest.mark.slow
def test_the_live_path_reads_as_an_uncached_one_on_a_real_chat(smollm2):
    lens = smollm2.lens.jacobian().load()
    assert (lens.layers, lens.n_prompts >= 16) == ((4, 7, 10, 13, 16, 19, 22, 25, 27), True)
    first = smollm2.chat(TOWER, 24)
    history = [*TOWER, {"role": "assistant", "content": first.continuation.removesuffix("<|im_end|>")}]
    steps = list(lens.stream([*history, {"role": "user", "content": "And its river?"}], 12, after=first))
    cached, positions = steps[-1].recording, [step.position for step in steps]
    assert cached.recipe.reused == first.n_positions
    assert "".join(step.token for step in steps).startswith("And its river?<|im_end|>")
    assert "".join(step.said for step in steps if step.phase == "generating") == cached.continuation
    uncached = lens.logits(smollm2.run(cached.token_ids[:-1]), positions)
    assert torch.equal(torch.stack([step.top_ids for step in steps], 1), uncached.topk(5).indices)
    assert torch.cosine_similarity(lens.logits(cached, positions).double(), uncached.double(), -1).min() >= 0.99998


@pytest.mark.slow
@pytest.mark.skipif(not SHARED.is_dir(), reason="the evaluation prompts are not part of this project")
@pytest.mark.parametrize(("name", "least"), [("typo", 0.25), ("multihop", 0.30)])
def test_the_shipped_lens_reads_words_that_are_never_said(smollm2, name, least):
    from benchmarks.lenses import pass_at_ten

    assert pass_at_ten(smollm2.lens.jacobian(tokens="last", top_k=10).load(), name) >= least


def test_only_word_starts_are_shown_in_any_script(gpt2):
    vocabulary = gpt2.binding.vocabulary
    shown = words.word_starts(vocabulary, 50257)
    for text, expected in {
        " Paris": "Paris",
        " café": "café",
        " 42": "42",
        "の": "の",
        "itude": None,
        " ,": None,
    }.items():
        assert shown.get(vocabulary.token_id(text, 50257)) == expected
    assert not any("\ufffd" in word or " " in word for word in shown.values())
    pieces = rk.Prober(tiny.llama(), tiny.tokenizer()).binding.vocabulary
    assert list(words.word_starts(pieces, 300).values()) == ["a", "b"]


def test_an_echo_is_a_whole_word_that_the_text_already_holds(gpt2):
    vocabulary = gpt2.binding.vocabulary
    echoes = words.Echoes(vocabulary, ids := gpt2.run("The Eiffel TOWER 東京").token_ids)
    assert [echoes.holds(0, "tower", position) for position in (4, 5)] == [False, True]
    assert [echoes.holds(0, word, len(ids) - 1) for word in ("eiffel", "iff", "東", "Paris")] == [
        True,
        False,
        True,
        False,
    ]


@pytest.mark.slow
def test_shown_words_keep_their_whole_vocabulary_probability_and_constant_ones_are_damped(smollm2):
    lens, rec = smollm2.lens.jacobian().load(), smollm2.chat(TOWER, 1)
    reader = words.WordReader(lens)
    tower, marker = rec.tokens.index(" Tower"), rec.n_positions - 4
    columns = list(reader.read(rec, range(tower, marker + 1)))
    probs = lens.logits(rec, tower).softmax(-1)[:, 0]
    for layer, cell in enumerate(columns[0]):
        assert [word.prob for word in cell] == pytest.approx(probs[layer, [w.id for w in cell]].tolist(), abs=1e-5)
    own = next(word for word in columns[0][0] if word.text == "tower")
    assert (own.echo, own.weight) == (True, 1)
    assert rec.tokens[marker] == "<|im_start|>"
    assert columns[-1][0][0].weight < 0.05


def test_a_character_split_over_tokens_is_labelled_whole_while_streaming(llama, monkeypatch):
    monkeypatch.setattr(live, "_MOST_WAITING", 1)
    script = iter([*(3 + byte for byte in "鬱x🧪".encode()), 3 + 0xE9])
    llama.model.lm_head.register_forward_hook(
        lambda _, x, y: y.index_fill(-1, torch.tensor(next(script)), 99) if x[0].shape[1] == 1 else y
    )
    said = [step.said for step in llama.lens.logit().stream(IDS, 9) if step.said]
    assert said == ["鬱(1/3)", "鬱(2/3)", "鬱(3/3)", "x", *(f"🧪({n}/4)" for n in range(1, 5)), "<0xE9>"]


def test_a_published_lens_is_silent_only_on_the_revision_that_it_was_fitted_on(llama, tmp_path, monkeypatch):
    torch.save({"J": {1: torch.eye(32)}}, tmp_path / "lens.pt")
    monkeypatch.setattr(locations, "download", lambda model: tmp_path / "lens.pt")
    monkeypatch.setattr(locations.hub, "cached_file", lambda *_: tmp_path / "final" / "config.json")
    with warnings.catch_warnings(action="error"):
        rk.Prober(llama.model, revision="final").lens.jacobian().fetch("gpt2")
    with pytest.warns(rk.RikuganWarning, match="can't tell whether these weights are"):
        rk.Prober(llama.model, revision="step1000").lens.jacobian().fetch("gpt2")


def test_the_top_of_a_large_vocabulary_is_what_topk_finds():
    scores = torch.randn(2, 3, 5003, generator=torch.Generator().manual_seed(0))
    scores[0, 0, 5001], scores[0, 1, 130:135] = 9, torch.arange(5.0, 10)  # past the last block, and all in one
    assert all(map(torch.equal, largest(scores, 5), scores.topk(5)))


def test_a_live_lens_shows_nothing_that_a_changed_model_wrote(llama, monkeypatch):
    def change(*_):
        with torch.no_grad():
            llama.model.model.layers[0].mlp.up_proj.weight.mul_(2)
        return 5

    steps = llama.lens.logit().stream(IDS, 6)
    assert [next(steps).position for _ in IDS] == list(range(len(IDS)))
    change()
    with pytest.raises(rk.OtherModelError, match="mixture of two models"):
        next(steps)
    steps = llama.lens.logit().stream(IDS, 6)
    assert [next(steps).position for _ in IDS] == list(range(len(IDS)))
    monkeypatch.setattr("rikugan.engine.runs.choose", change)  # between two tokens, as another thread might
    with pytest.raises(rk.OtherModelError, match="mixture of two models"):
        next(steps)
