"""What averages, contrasts or indexes activations never takes an attention sink for content, nor loses a first word."""

import math
from pathlib import Path

import pytest
import torch
from support import tiny
from support.tiny import close
from tokenizers import processors

import rikugan as rk
from rikugan.engine import capture, sinks
from rikugan.methods.causal.inputs.alignment import aligned
from rikugan.model.inputs.prompts import Encoded, encode

DATA = Path(__file__).parents[1] / "data"
STREAM, NEURONS = "blocks.1.hook_resid_post", "blocks.1.mlp.hook_post"
TEXTS = ["a cat sat. on", "b dog ran. off", "a fox hid. in"]


@pytest.fixture(scope="module")
def p():
    """Like GPT-2, it adds no BOS and has a huge stream at position 0. Like Pythia, it has another on a full stop."""
    model, tokenizer = tiny.gpt2(), tiny.tokenizer()
    tokenizer.backend_tokenizer.post_processor = processors.TemplateProcessing(single="$A")
    with torch.no_grad():
        model.transformer.wpe.weight[0] *= 300
        model.lm_head.weight = torch.nn.Parameter(model.lm_head.weight.clone())
        model.transformer.wte.weight[tokenizer.convert_tokens_to_ids("<0x2E>")] *= 300
    model.config.tie_word_embeddings = False
    return rk.Prober(model, tokenizer)


def words(p, text, site):
    """[token, ...]: the site on every token of the text but its full stops, read after BOS."""
    rec = p.run(text, bos=True)
    return rec[site][[at for at, token in enumerate(rec.tokens) if at and token != "."]]


def all_words(p, site):
    return torch.cat([words(p, text, site) for text in TEXTS])


def test_runs_still_start_with_the_first_word(p):
    ids = p.processor("a cat")["input_ids"]
    assert 1 not in ids
    assert p.run("a cat").token_ids == p.generate("a cat", 1).token_ids[:-1] == ids
    close(p.collect("a cat", STREAM)[STREAM], p.model(torch.tensor([ids]), output_hidden_states=True)[2][2][0])


def test_a_steering_vector_is_of_words(p):
    def vector(positive, negative, **options):
        return p.steering_vector(positive, negative, [1], **options).vectors[1]

    first_words = words(p, "a", STREAM)[0] - words(p, "b", STREAM)[0]
    close(vector("a", "b"), first_words)
    close(vector("a cat", "b dog", positions=0), first_words)
    close(vector("a.", "b"), first_words)
    marked = [rk.Prompt.marked(text) for text in ("[[x:a]] cat", "[[x:b]] dog")]
    close(vector(*marked, positions="x"), first_words)
    close(vector(TEXTS, "b", positions="all"), all_words(p, STREAM).mean(0) - words(p, "b", STREAM)[0])
    with pytest.raises(rk.ArgumentError, match="only an attention sink"):
        vector("a", "b", bos=False)


def test_love_against_hate_on_gpt2(gpt2):
    assert float(gpt2.steering_vector("Love", "Hate", layers=[6]).vectors[6].norm()) == pytest.approx(68, abs=1)


def test_a_mean_is_of_every_word_of_the_references(p):
    ablation = p.causal.ablate("resid_post", layers=[1], mode="mean")
    found = p.run("b cow", edits=ablation.edits("b cow", reference=[*TEXTS, "b"]))[STREAM]
    expected = torch.cat([all_words(p, STREAM), words(p, "b", STREAM)]).mean(0)
    close(found[1:], expected.expand_as(found[1:]))
    close(found[0], torch.stack([p.run(text)[STREAM][0] for text in (*TEXTS, "b")]).mean(0))


def test_resampling_draws_words_and_a_prompts_own_values_change_nothing(p):
    def resampled(text, reference):
        ablation = p.causal.ablate("resid_post", layers=[1], mode="resample")
        return p.run(text, edits=ablation.edits(text, reference=reference))[STREAM]

    close(resampled("b cow", ["a."])[1:], words(p, "a", STREAM).expand(4, -1))
    close(resampled(TEXTS[0], TEXTS[:1]), p.run(TEXTS[0])[STREAM])
    lengths = resampled("b " * 55 + "b", None).norm(dim=-1)  # from the neutral sentences, which have full stops
    assert lengths[1:].max() < lengths[0] / 10


def test_an_index_has_first_words_and_no_sink(p):
    index, expected = p.index(STREAM, TEXTS, progress=False), all_words(p, STREAM)
    assert index.info.n_tokens == len(expected)
    close(torch.tensor([index.unit(n).maximum for n in range(len(index))]), expected.amax(0).clamp(min=0))
    assert not index.search(".")
    found = p.index(NEURONS, ["b", "b", "a"], progress=False).search("b")
    assert found
    assert found[0].maximum == pytest.approx(float(words(p, "b", NEURONS)[0, found[0].unit]), rel=1e-4)


def test_a_dictionary_is_trained_and_measured_on_words(p):
    expected = all_words(p, STREAM)
    sae = p.sae.topk(STREAM, 16, 4).fit(TEXTS, tokens=256, batch=16, progress=False)
    assert sae.dictionary.tensors["b_dec"].norm() < 2 * expected.mean(0).norm()
    quality, codes = sae.measure(TEXTS), sae.encode(expected)
    unexplained = (expected - sae.decode(codes)).square().sum() / (expected - expected.mean(0)).square().sum()
    assert quality.n_tokens == sae.profile(TEXTS).metadata["n_tokens"] == len(expected)
    assert quality.explained_variance == pytest.approx(1 - float(unexplained), abs=1e-4)
    read = sae.run("a b. a")
    assert read["ordinary"].tolist() == [False, True, False, True]


def test_a_tuned_lens_is_measured_on_words(p):
    lens = p.lens.tuned([1]).fit(TEXTS, progress=False)
    final, early = (p.binding.decode(all_words(p, f"blocks.{n}.hook_resid_post")).log_softmax(-1) for n in (2, 1))
    found = lens.evaluate(TEXTS, progress=False)
    assert found.metadata["n_tokens"] == len(final)
    close(found["logit_kl"][0], (final.exp() * (final - early)).sum(-1).mean())


def test_pruning_scores_are_of_words(p):
    recs = p.run(TEXTS, bos=True)
    cosines = torch.cat([torch.cosine_similarity(rec["blocks.1.hook_resid_pre"], rec[STREAM], -1)[1:] for rec in recs])
    close(p.prune.block_influence(TEXTS)["score"][1], 1 - cosines.mean())
    last = [words(p, "a cat", site)[-1] for site in ("blocks.1.hook_resid_pre", STREAM)]
    close(p.prune.angular_distance(["a cat."], n=1)["score"][1], torch.cosine_similarity(*last, 0).arccos() / math.pi)


def test_healing_is_fitted_on_words_and_leaves_every_sink_as_it_is(p):
    output, kept = "blocks.0.hook_mlp_out", "blocks.0.hook_resid_post"
    written, error = all_words(p, output).double(), (all_words(p, STREAM) - all_words(p, kept)).double()
    recs = p.run(TEXTS, bos=True)
    held = [rec[output][[0, rec.tokens.index(".")]] for rec in recs] + [p.run(text)[output][:1] for text in TEXTS]
    held, gram = torch.cat(held).double(), written.T @ written
    damping = 0.1 * gram.diagonal().median() * torch.eye(len(gram))
    expected = torch.linalg.solve(gram + held.T @ held + damping, written.T @ error)
    close(p.prune.heal([1], TEXTS, ridge=0.1).corrections[0], expected.float(), 1e-3)


def test_a_model_with_no_bos_opens_windows_with_the_token_that_ends_a_document():
    tokenizer = tiny.tokenizer()
    tokenizer.backend_tokenizer.post_processor = processors.TemplateProcessing(single="$A")
    tokenizer.bos_token = None
    p = rk.Prober(tiny.llama(bos_token_id=None), tokenizer)
    a, b = p.run("a b").token_ids
    assert list(rk.Corpus(["a b"], 2).windows(p)) == [(2, a), (2, b)]
    assert list(rk.Corpus(["a b"], 2, bos=False).windows(p)) == [(a, b)]


def test_a_span_mean_leaves_position_0_apart(p):
    short, long = (rk.Prompt.marked(f"[[name:{name}]] cat") for name in ("a b", "b a b"))
    alignment = aligned(p.binding, encode(p.binding, short), encode(p.binding, long), uneven="mean")
    assert alignment.sources[:2] == ((0,), (1, 2))
    with pytest.warns(rk.RikuganWarning):
        found = p.causal.patch("resid_pre", "span", [0], uneven="mean", direction="noise").run(
            short, long, rk.LogitDiff(5, 6)
        )
    assert found.labels["span"][0] == "name (first of 3 source tokens, then the mean of the rest)"


def test_real_models_keep_their_first_words_and_pythia_loses_its_first_full_stop(gpt2, smollm2, real):
    texts = ["Paris is large. It lies on a river.", "Love is all"]
    for model, expected in ((gpt2, []), (smollm2, []), (real("EleutherAI/pythia-70m"), ["."])):
        windows, streams = list(rk.Corpus(texts).windows(model)), sinks.every_stream(model.shape)
        found = capture.capture(model.binding, [*map(Encoded, windows)], [], watch=streams).sinks().nonzero().tolist()
        assert [model.binding.vocabulary.label(windows[row][at]) for row, at in found if at] == expected


def test_an_index_of_the_first_format_opens_with_a_warning_and_is_never_extended(p, tmp_path):
    folder = p.index(NEURONS, TEXTS, tmp_path / "index", progress=False).folder
    rk.Index(folder).label(3, "mine")
    file = folder / "index.safetensors"
    file.write_bytes(file.read_bytes().replace(b'format_version\\": 2', b'format_version\\": 1'))
    with pytest.warns(rk.RikuganWarning, match="may lack the first word"):
        rk.Index(folder).search("a")
    with pytest.raises(rk.ArgumentError, match=r"can't be extended or reused.*rebuild=True"):
        p.index(NEURONS, TEXTS, folder, progress=False)
    rebuilt = p.index(NEURONS, TEXTS, folder, rebuild=True, progress=False)
    assert (rebuilt.info.warning, rebuilt.labels) == (None, {3: "mine"})
    assert [rk.Index(DATA / f"format-{n}-index").info.warning is None for n in (1, 2)] == [False, True]


def test_checkpoints_that_counted_sinks_are_not_resumed(p, tmp_path):
    lens = p.lens.tuned([1]).fit(TEXTS[:2], progress=False)
    del lens.data.fit["settings"]["attention_sinks"]
    lens.save(tmp_path / "old.lens")
    with pytest.raises(rk.FileError, match="can't go on from it"):
        p.lens.tuned([1]).fit(TEXTS, checkpoint=tmp_path / "old.lens", progress=False)

    recipe, options = p.sae.topk(STREAM, 16, 4), {"tokens": 32, "batch": 16, "progress": False}
    dictionary = recipe.fit(TEXTS, **options).dictionary
    del dictionary.card["training"]["settings"]["finds_sinks"]
    dictionary.write(tmp_path / "old.sae")
    with pytest.raises(rk.FileError, match="earlier Rikugan"):
        recipe.fit(TEXTS, checkpoint=tmp_path / "old.sae", **options)
