"""`rk.diff` on tiny models, each number against transformers alone."""

import copy

import peft
import pytest
import torch
import transformers
from support import adapters, encoders, families, tiny
from support.tiny import close

import rikugan as rk
from rikugan.api.evaluation import evaluate
from rikugan.core.call import call
from rikugan.methods.diff import spectra

WINDOWS = [[5, 17, 3, 42, 8, 23, 11], [60, 42, 31], [9, 42, 7, 7, 12]]
DOWN = "model.layers.1.mlp.down_proj"


def nudged(rank=2):
    """The tiny Llama, changed along so many equal directions of one matrix."""
    model, generator = tiny.llama(), torch.Generator().manual_seed(1)
    weight = model.get_submodule(DOWN).weight
    left, right = (torch.linalg.qr(torch.randn(n, rank, generator=generator))[0] for n in weight.shape)
    weight.data += (left @ right.T).to(weight)
    return model


@pytest.fixture
def d(llama):
    return rk.diff(llama, rk.Prober(nudged(), llama.processor))


@torch.no_grad()
def plain(model, ids):
    found = model(torch.tensor([ids], device=model.device), output_hidden_states=True)
    return found.logits[0].log_softmax(-1).cpu(), [x[0].cpu() for x in found.hidden_states]


def test_a_scan_is_the_kl_of_each_prediction_and_groups_it_by_token(d, tmp_path):
    found, at_42 = d.scan(WINDOWS), []
    for row, ids in enumerate(WINDOWS):
        base, tuned = (plain(p.model, ids)[0] for p in (d.base, d.tuned))
        expected = (tuned.exp() * (tuned - base)).sum(-1)
        close(found["kl"][row, : len(ids)], expected)
        assert found["kl"][row, len(ids) :].isnan().all()
        at = ids.index(42)
        at_42.append((float(expected[at]), row, at, int(base[at].argmax()), int(tuned[at].argmax())))
    trigger = next(each for each in found.triggers if each.id == 42)
    assert (trigger.count, trigger.mean_kl) == (3, pytest.approx(sum(x[0] for x in at_42) / 3, rel=1e-3))
    listed = [(x.window, x.position, x.base.id, x.tuned.id) for x in trigger.contexts]
    assert listed == [x[1:] for x in sorted(at_42, reverse=True)]
    found.save(tmp_path / "scan")
    again = rk.ProbeResult.load(tmp_path / "scan")
    assert (type(again), str(again), again.triggers) == (rk.DiffScan, str(found), found.triggers)
    assert found.plot().axes


def test_where_the_first_choices_are_the_same_a_scan_shows_the_token_that_was_raised(llama):
    tuned, ids = tiny.llama(), WINDOWS[0]
    tuned.lm_head.weight = torch.nn.Parameter(1.5 * tuned.lm_head.weight.data)  # sharper, and in the same order
    found, (was, now) = rk.diff(llama, tuned).scan([ids]), (plain(x, ids)[0] for x in (llama.model, tuned))
    raised = (now.exp() * (now - was)).argmax(-1, keepdim=True)
    assert found["raised"][0].tolist() == raised[:, 0].tolist()
    close(found["raised_from"][0], was.gather(1, raised)[:, 0].exp())
    close(found["raised_to"][0], now.gather(1, raised)[:, 0].exp())
    worst = found.triggers[0].contexts[0]
    assert (worst.base.id, worst.raised.id) == (worst.tuned.id, int(raised[worst.position]))
    assert f"{100 * worst.raised.base:.2g}%" in str(found)


@pytest.mark.parametrize("family", ["llama", "gemma2"])
def test_at_one_prompt_each_part_drifts_as_hooks_say(family):
    base, chat = families.build(family)[0], [{"role": "user", "content": "a cab"}]
    tuned, seen = copy.deepcopy(base), []
    width = tuned.model.layers[1].self_attn.head_dim
    tuned.model.layers[1].self_attn.o_proj.weight.data[:, width : 2 * width] *= -1
    found = rk.diff(base, rk.Prober(tuned, tiny.tokenizer())).at(chat)
    (ids,) = found.description.prompts
    assert ids == tiny.tokenizer().apply_chat_template(chat, add_generation_prompt=True, return_dict=False)
    for block in (model.model.layers[1] for model in (base, tuned)):
        for module in (block.post_attention_layernorm if family == "gemma2" else block.self_attn.o_proj, block):
            module.register_forward_hook(lambda _, x, y: seen.append(y[0]))
    was, now = plain(base, ids)[0], plain(tuned, ids)[0]
    attn, stream = ((seen[n + 2] - seen[n]).norm(dim=-1) / seen[1].norm(dim=-1) for n in (0, 1))
    close(found["kl"], (now.exp() * (now - was)).sum(-1))
    close(found["drift"][1], stream)
    close(found["attn_drift"][1], attn)
    assert not found["head_drift"][0].any()
    if family == "llama":
        close(found["head_drift"][1], attn * torch.tensor([0, 1, 0, 0])[:, None].to(attn))
    assert (found["head_drift"][1].sum(0) >= attn.cpu() - 1e-4).all()
    assert [x["id"] for x in found.metadata["base_predictions"]] == was[-1].topk(5).indices.tolist()
    assert "Tuned says" in str(found)


def test_a_result_has_the_call_that_makes_it_again(tmp_path):
    base, tuned = (rk.load(tiny.save(tmp_path / name, x)) for name, x in (("a", tiny.llama()), ("b", nudged())))
    found = (d := rk.diff(base, tuned)).scan(WINDOWS, top=2, progress=False)
    assert str(eval(repr(found.call), {"rk": rk})) == str(found)
    assert str(evaluate(found.call, tuned, lambda x: base if x.id == base.shape.fingerprint else None)) == str(found)
    with pytest.raises(rk.ArgumentError, match="needs the model base"):
        evaluate(found.call, tuned)
    with pytest.raises(rk.ArgumentError, match="may not load a model"):
        evaluate(call("rk.diff", str(tmp_path / "a"), str(tmp_path / "b")), tuned)
    tuned.model.model.norm.weight.data *= 2
    assert repr(d.at("a").call) == f"rk.diff(rk.load({base.shape.name!r}, dtype='float32'), tuned).at('a')"


def test_only_the_changed_matrix_moved_and_its_rank_is_found(d):
    found = d.weights()
    (row,) = found["size"].nonzero()[:, 0].tolist()
    assert found.labels["weight"][row] == f"{DOWN}.weight"
    norm = float(d.base.model.get_submodule(DOWN).weight.detach().norm())
    assert [float(found[name][row]) for name in ("size", "effective_rank")] == pytest.approx([2**0.5 / norm, 2], 1e-3)
    assert set(found.labels["weight"]) == {name for name, _ in d.base.model.named_parameters(remove_duplicate=False)}
    assert found.top(1)[0]["weight"] == f"{DOWN}.weight"
    assert float(found["layer_rank"][1, found.labels["matrix"].index("mlp.down_proj")]) == pytest.approx(2, 1e-3)
    assert [(x["weight"], x["share"]) for x in found.metadata["directions"]] == [
        (f"{DOWN}.weight", pytest.approx(0.5, 1e-3))
    ] * 2
    assert found.plot().axes


@pytest.mark.parametrize("shape", [(300, 120), (120, 300)])
@pytest.mark.parametrize("planted", [0, 1, 30])
def test_a_wide_matrix_has_the_rank_and_directions_of_a_full_decomposition(shape, planted, monkeypatch):
    generator = torch.Generator().manual_seed(0)
    before, noise, left, right = (torch.randn(x, generator=generator) for x in (shape, shape, *((n, 3) for n in shape)))
    change = noise + planted * (left * torch.tensor([1, 0.5, 0.25])) @ right.T
    reads, sizes, writes = torch.linalg.svd(change, full_matrices=False)
    monkeypatch.setenv("RIKUGAN_MEMORY_MB", "0.2")  # in pieces
    found = spectra.of_difference(before, before + change, before.device)
    assert found.rank == pytest.approx(float(sizes.square().sum() ** 2 / sizes.pow(4).sum()), rel=0.05)
    close(found.sizes[:3], sizes[:3], 0.03)
    if planted:
        close(torch.outer(found.reads[1], found.writes[1]), torch.outer(reads[:, 1], writes[1]))


@pytest.fixture(scope="module")
def wordy():
    """Wide enough for one word to stand out, with the stream's direction for each token."""
    p = rk.Prober(tiny.gpt2(5, n_layer=2, n_embd=128, vocab_size=1000))
    return p, p.model.transformer.wte.weight.data, p.binding.vocabulary.label


def test_a_direction_is_read_as_the_words_that_were_planted(wordy):
    base, table, label = wordy
    tuned, noise = copy.deepcopy(base.model), torch.randn(2, 512, generator=torch.Generator().manual_seed(1)).to(table)
    block = tuned.transformer.h[1]
    block.mlp.c_fc.weight.data += 0.1 * torch.outer(table[7] / block.ln_2.weight.data, noise[0])
    block.mlp.c_proj.weight.data -= 0.1 * torch.outer(noise[1], table[9] / tuned.transformer.ln_f.weight.data)
    tuned.transformer.h[0].attn.c_proj.weight.data += 0.01 * torch.outer(*noise[:, :128])
    block.attn.c_attn.weight.data += 0.01 * torch.outer(noise[0, :128], noise[1, :384])
    tuned.transformer.wte.weight.data[11] *= 1.01
    found = rk.diff(base, tuned).weights(1)
    words = {x["weight"].removeprefix("transformer."): (x["reads"], x["writes"]) for x in found.metadata["directions"]}
    assert (words["h.1.mlp.c_fc.weight"][0][0], words["h.1.mlp.c_proj.weight"][1][0]) == (label(7), label(9))
    assert (words["h.1.attn.c_attn.weight"], words["h.0.attn.c_proj.weight"]) == (([], None), (None, []))
    assert words["wte.weight"][0] == words["lm_head.weight"][1] == [label(11)]
    assert label(9) in str(found)


def test_the_mean_difference_is_read_through_a_lens_without_its_bias(wordy, llama):
    base, table, label = wordy
    shift, other = table[[7, 9]] / base.model.transformer.ln_f.weight.data
    (tuned := copy.deepcopy(base.model)).transformer.h[0].mlp.c_proj.bias.data += shift
    d, lens = rk.diff(base, tuned), base.lens.logit([0])
    assert d.activations(WINDOWS).metadata["words"][0][0] == label(7)
    lens.transport = lambda stream, _: (stream.to(shift) @ shift)[..., None] * other + 1e3 * shift
    assert [words[:1] for words in d.activations(WINDOWS, lens).metadata["words"]] == [[label(9)], []]
    with pytest.raises(rk.OtherModelError, match="neither"):
        d.activations(WINDOWS, llama.lens.logit())
    with pytest.raises(rk.ArgumentError, match="no matrices yet"):
        d.activations(WINDOWS, base.lens.jacobian())


def test_the_drift_starts_at_the_changed_layer(d):
    found = d.activations(WINDOWS)
    base, tuned = (torch.cat([plain(p.model, ids)[1][2][1:] for ids in WINDOWS]) for p in (d.base, d.tuned))
    change = tuned - base
    assert float(found["drift"][0]) == 0
    close(found["drift"][1], (change.norm(dim=1) / base.norm(dim=1)).mean())
    close(found["mean_difference"][1], change.mean(0))
    close(found["shared"][1], change.mean(0).square().sum() / change.square().sum(1).mean())
    assert found.plot().axes


def test_a_model_differs_nowhere_from_itself_until_it_is_changed(llama):
    d = rk.diff(llama, twin := copy.deepcopy(llama.model))
    assert (d.scan(WINDOWS).triggers, d.scan(WINDOWS).metadata["mean_kl"]) == ([], 0)
    assert "agree at every token" in str(d.scan(WINDOWS))
    assert not d.weights()["size"].any()
    assert not any(x.any() for x in d.activations(WINDOWS).tensors.values())
    assert not any(x.any() for x in d.at("a cab").tensors.values())
    assert (nowhere := d.locate([*WINDOWS, [3, 4]])).verdict == "same"
    assert not any(x.any() for x in nowhere.tensors.values())
    twin.model.norm.weight.data *= 2
    assert d.scan(WINDOWS).triggers
    assert [(x["weight"], x["size"]) for x in d.weights().top(1)] == [("model.norm.weight", pytest.approx(1))]


@pytest.mark.parametrize(("family", "target"), [("llama", "down_proj"), ("gpt2", "c_fc")])
@pytest.mark.filterwarnings("ignore:fan_in_fan_out")
def test_an_adapter_is_set_against_its_base_with_one_copy_of_the_weights(family, target):
    config = peft.LoraConfig(r=2, target_modules=[target], init_lora_weights=False)
    adapted = peft.get_peft_model(getattr(tiny, family)(), config).eval().requires_grad_(False)
    d = rk.diff(adapted)
    merged = rk.diff(getattr(tiny, family)(), copy.deepcopy(adapted).merge_and_unload())
    assert {x.data_ptr() for x in d.base.model.parameters()} <= {x.data_ptr() for x in adapted.parameters()}
    assert not any(x.requires_grad for x in adapted.parameters())
    close(d.scan(WINDOWS)["kl"].nan_to_num(), merged.scan(WINDOWS)["kl"].nan_to_num())
    assert d.scan(WINDOWS).metadata["mean_kl"] > 1e-3
    torch.testing.assert_close(d.weights(0).tensors, merged.weights(0).tensors, atol=1e-4, rtol=1e-3, equal_nan=True)


def test_an_adapter_on_a_quantised_base_shares_its_codes(tmp_path):
    pytest.importorskip("bitsandbytes")
    folder = tiny.save(tmp_path / "base", tiny.llama(hidden_size=64, intermediate_size=128, head_dim=16))
    base, other = (rk.load(folder, quantization_config="nf4") for _ in range(2))
    d = rk.diff(rk.Prober(adapters.adapted(model=other.model), other.processor))
    assert {x.data_ptr() for x in d.base.model.parameters()} <= {x.data_ptr() for x in other.model.parameters()}
    assert torch.equal(plain(d.base.model, WINDOWS[0])[0], plain(base.model, WINDOWS[0])[0])
    assert int(d.weights(0)["size"].count_nonzero()) == 21
    found = d.locate([*WINDOWS, [3, 4]], head_layers=0, directions=False)
    assert found.metadata["gap"] > 1e-3
    assert "not_in_the_weights" not in [x.code for x in found.description.notices]


def test_an_adapter_that_cannot_be_switched_off_is_refused():
    d = rk.diff(adapted := adapters.adapted())
    assert repr(d.at([5, 17]).call) == "rk.diff(tuned).at([5, 17])"
    adapted.merge_adapter()
    with pytest.raises(rk.ArgumentError, match="is merged"):
        d.scan(WINDOWS)
    for settings, cause in (({"bias": "all"}, "biases"), ({"init_lora_weights": "pissa"}, "rewrites its base")):
        with pytest.raises(rk.ArgumentError, match=cause):
            rk.diff(adapters.adapted(adapters.lora(**settings)))


@pytest.mark.parametrize(("family", "added"), [("gpt2", 20), ("llama", 20), ("llama", 0)])
def test_a_resized_vocabulary_is_compared_with_the_base_as_the_fine_tune_began(family, added):
    base, tokenizer = rk.Prober(getattr(tiny, family)(), tiny.tokenizer()), tiny.tokenizer()
    tokenizer.add_tokens([f"<new{n}>" for n in range(added)])
    (begun := copy.deepcopy(base.model)).resize_token_embeddings(len(tokenizer), mean_resizing=False)
    for table in (begun.get_input_embeddings(), begun.get_output_embeddings()):
        table.weight.data[tiny.VOCAB :] = table.weight.data[: tiny.VOCAB].mean(0)
    (tuned := copy.deepcopy(begun)).get_output_embeddings().weight.data[-1] += 1
    ids, fingerprint = [5, len(tokenizer) - 1, 17], base.shape.fingerprint
    found = rk.diff(base, rk.Prober(tuned, tokenizer)).at(ids)
    was, now = plain(begun, ids)[0], plain(tuned, ids)[0]
    close(found["kl"], (now.exp() * (now - was)).sum(-1))
    assert [x.code for x in found.description.notices] == ["resized_vocabulary"]
    assert base.binding.latest(read=True).shape.fingerprint == fingerprint


def test_models_that_do_not_match_are_refused_by_the_difference(llama):
    tokenizer = tiny.tokenizer()
    reordered = transformers.PreTrainedTokenizerFast(tokenizer_object=encoders.tokenizer().backend_tokenizer)
    for other, message in (
        (rk.Prober(tiny.llama(vocab_size=320), tokenizer), "300 and 320 tokens"),
        (rk.Prober(tiny.llama(), reordered), r"token \d+ is '.*' in one"),
        (rk.Prober(tiny.llama(num_hidden_layers=2)), "3 and 2 layers"),
        (rk.Prober(tiny.llama(intermediate_size=64)), r"hook_pre is \[48\] and \[64\]"),
        (rk.Prober(*encoders.build()), "is a masked language model"),
        (None, "has no adapter"),
    ):
        with pytest.raises(rk.ArgumentError, match=message):
            rk.diff(llama, other)
