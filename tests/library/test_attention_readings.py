"""Every reading against arithmetic on transformers' own eager patterns and gradients."""

import copy
import json
import threading
from functools import cache
from pathlib import Path

import accelerate
import pytest
import torch
from support import families, tiny
from support.tiny import IDS, close

import rikugan as rk
from rikugan.model.inputs.images import sample_image

pytestmark = pytest.mark.filterwarnings("ignore::rikugan.RikuganWarning")
REPEATING = [40, 41, 42, 40, 41, 43, 40, 41, 42]
WITH_IMAGES = ["qwen3_vl", "qwen3_5", "idefics3", "gemma3", "vit"]


@cache
def prober(name):
    return rk.Prober(*families.build(name, "eager"))


def input_for(name):
    if name in families.LANGUAGE:
        return REPEATING
    return sample_image() if name == "vit" else rk.Prompt("ab", sample_image(), tiles=False)


def eager(p, x, score=lambda logits: logits[-1, 3]):
    """The score, and each softmax layer's pattern and gradient."""
    recipe = p.run(x).recipe
    given = {} if p.shape.task == "classify" else {"input_ids": torch.tensor([recipe.token_ids]), "use_cache": False}
    output = p.model(**given, **(recipe.media.inputs if recipe.media else {}), output_attentions=True)
    value = score(output.logits.view(-1, output.logits.shape[-1]))
    patterns = [pattern for pattern in output.attentions if pattern is not None]
    slopes = torch.autograd.grad(value, patterns)
    layers = [n for n in range(p.shape.n_layers) if f"blocks.{n}.attn.hook_pattern" in p.sites()]
    return value.detach(), {n: (a[0].detach(), g[0]) for n, a, g in zip(layers, patterns, slopes, strict=True)}


def propagated(products):
    total = identity = torch.eye(products[0].shape[-1])
    for product in products:
        total = total + product.clamp(min=0).mean(0) @ total
    return total - identity


def relatively_close(found, expected, tolerance=1e-3):
    torch.testing.assert_close(found, expected, rtol=0, atol=tolerance * float(expected.abs().max()))


@pytest.mark.parametrize("name", [*families.LANGUAGE, *WITH_IMAGES])
def test_profile_and_maps_equal_their_formulas(name):
    p, x, metric, row = prober(name), input_for(name), rk.Logit(3), 0 if name == "vit" else -1
    score, layers = eager(p, x)
    profile, cam = p.attention.profile().run(x), p.attention.grad_cam(range(4)).run(x, metric)
    close(cam["score"], score)
    assert cam.metadata["read"] == [row % len(cam["map"])]
    for layer, (a, g) in layers.items():
        shares, at = a / a.sum(-1, keepdim=True), torch.arange(a.shape[-1])
        close(profile["entropy"][layer], torch.distributions.Categorical(shares).entropy().mean(1))
        close(profile["concentration"][layer], shares.max(-1).values.mean(1))
        close(profile["distance"][layer], (shares * (at[:, None] - at).abs()).sum(-1).mean(1))
        close(profile["received"][layer], a.mean(1))
        mass = dict(zip(profile.labels["group"], profile["mass"][layer].T, strict=True))
        close(mass["position 0"], a[..., 0].mean(1))
        close(mass["self"], a.diagonal(0, 1, 2).mean(1))
        close(mass.get("learned sink", torch.zeros(len(a))), 1 - a.sum(-1).mean(1))
        if name in families.VISION:
            close(mass["visual"], a[..., profile.metadata["image"]["positions"]].sum(-1).mean(1))
            close(mass["text"], 1 - mass["visual"])
        weight = g[:, a.sum(0) > 0].mean(1)
        relatively_close(cam["weight"][layer], weight)
        close(cam["by_layer"][layer], (weight @ a[:, row] / len(a)).clamp(min=0), 1e-5)
    if len(layers) == 4:
        rolled = identity = torch.eye(len(cam["map"]))
        for a, _ in layers.values():
            rolled = torch.nn.functional.normalize(a.mean(0) + identity, p=1) @ rolled
        rollout, relevance = p.attention.rollout().run(x), p.attention.relevance().run(x, metric)
        close(rollout["matrix"], rolled)
        close(rollout["map"], rolled[row])
        relatively_close(relevance["matrix"], expected := propagated([a * g for a, g in layers.values()]))
        relatively_close(relevance["map"], expected[row])


@pytest.mark.parametrize("name", [*families.LANGUAGE, *WITH_IMAGES])
def test_attribution_equals_a_loop_over_scaled_attention(name):
    p, x, layer = prober(name), input_for(name), 3 if "3_5" in name else 1

    def scaled(factor):  # z is linear in the pattern
        with p.binding.parts.blocks[layer].o_proj.module.register_forward_pre_hook(lambda _, z: (z[0] * factor,)):
            score, layers = eager(p, x)
        return score, *layers[layer]

    expected = sum(a * g / factor for factor in (0.25, 0.75) for _, a, g in [scaled(factor)]) / 2
    found = p.attention.attribution([layer], steps=2, full=True).run(x, rk.Logit(3))
    relatively_close(found["attribution"][0], expected)
    relatively_close(found["map"], expected.sum(0)[0 if name == "vit" else -1])
    close(found["effect"][0], found["score"] - scaled(0)[0])
    assert found.labels["layer"] == [str(layer)]


def test_attributions_sum_to_the_effect_or_say_that_they_do_not(llama):
    found = llama.attention.attribution(steps=200).run(IDS, rk.LogitDiff("ab", "cde"))
    relatively_close(found["head"].sum(1), found["effect"], 1e-2)
    with pytest.warns(rk.RikuganWarning, match="norm after attention undoes"):
        prober("olmo2").attention.attribution([1], steps=4).run(REPEATING)


def test_a_map_of_a_long_answer_sums_the_rows_that_predict_it():
    p, answer, n = prober("llama"), (50, 51, 52), len(REPEATING)
    score, layers = eager(p, [*REPEATING, 50, 51], lambda x: x[-3:].log_softmax(-1)[range(3), answer].sum())
    found = p.attention.relevance().run(REPEATING, rk.LogProb(answer))
    close(found["score"], score)
    relatively_close(found["map"], propagated([a * g for a, g in layers.values()])[-3:, :n].sum(0))
    assert found.metadata["read"] == [n - 1, n, n + 1]


def test_two_answers_gradients_are_added_before_they_are_rectified():
    p, n = prober("llama"), len(REPEATING)
    right, wrong = (p.processor(text, add_special_tokens=False).input_ids for text in ("ab", "cd"))
    products = torch.zeros(4, 4, n + 2, n + 2)
    for node, sign, ids in ((n, 1, right), (n + 1, -1, wrong)):
        _, layers = eager(p, [*REPEATING, ids[0]], lambda x, ids=ids: x[-2:].log_softmax(-1)[range(2), ids].sum())
        at = torch.tensor([*range(n), node])
        products[:, :, at[:, None], at] += sign * torch.stack([a * g for a, g in layers.values()])
    found = p.attention.relevance().run(REPEATING, rk.LogitDiff("ab", "cd"))
    relatively_close(found["map"], propagated(products)[-3:, :n].sum(0))


def test_the_row_read_follows_the_metric_which_defaults_to_the_top_prediction(p):
    assert p.attention.relevance().run(IDS, lambda logits: logits[4, 7]).metadata["read"] == [4]
    found, logits = p.attention.relevance().run(IDS), p.run(IDS).logits(-1)
    close(found["score"], logits.max() - logits.mean())
    assert found.metadata["metric"] == repr(rk.CenteredLogit(int(logits.argmax())))


def test_dtd_equals_its_rules_applied_by_autograd():
    p, label, seen = prober("vit"), 2, {}
    _, layers = eager(p, sample_image(), lambda logits: logits[0, label])
    model = copy.deepcopy(p.model).double()
    for module in model.modules():
        module.register_forward_hook(lambda m, args, out: seen.update({m: (args[0] if args else None, out)}))
    model(p.processor(sample_image(), return_tensors="pt").pixel_values.double())

    def shared(relevance, function, *operands):
        output, pull = torch.func.vjp(function, *operands)
        return [x * slope for x, slope in zip(operands, pull((relevance / output).nan_to_num()), strict=True)]

    def linear(relevance, module):
        return shared(relevance, lambda x: (x[..., None, :] * module.weight).clamp(min=0).sum(-1), seen[module][0])[0]

    def added(relevance, *operands):
        parts = shared(relevance, torch.add, *operands)
        sizes = [part.sum().abs() for part in parts]
        return [
            part / part.sum() * size / sum(sizes) * relevance.sum() for part, size in zip(parts, sizes, strict=True)
        ]

    relevance, products = torch.zeros(1, 17, 16).double(), []
    relevance[:, 0] = linear(torch.eye(6).double()[[label]], model.classifier)
    for index, block in reversed(list(enumerate(model.vit.layers))):
        skip, branch = added(relevance, seen[block.layernorm_after][0], seen[block.mlp][1])
        relevance = skip + linear(linear(branch, block.mlp.fc2), block.mlp.fc1)
        own = block.attention
        skip, branch = added(relevance, seen[block.layernorm_before][0], seen[own][1][0])
        projections = (own.q_proj, own.k_proj, own.v_proj)
        q, k, v, z = (
            x.view(17, 2, 8).transpose(0, 1) for x in [*(seen[m][1] for m in projections), linear(branch, own.o_proj)]
        )
        at_pattern, at_v = shared(z / 2, torch.matmul, seen[own][1][1][0], v)
        reached = [*shared(at_pattern / 2, lambda q, k: q @ k.mT, q, k), at_v]
        relevance = skip + sum(
            linear(r.transpose(0, 1).reshape(1, 17, 16), m) for r, m in zip(reached, projections, strict=True)
        )
        products.insert(0, at_pattern.detach().float() * layers[index][1])
    found = p.attention.dtd().run(sample_image(), rk.ClassScore(label))
    relatively_close(found["map"], propagated(products)[0], 1e-2)
    assert found.metadata["conserved"] == pytest.approx(1, abs=1e-3)


def test_head_scores_agree_with_transformer_lens(gpt2):
    reference = json.loads((Path(__file__).parents[1] / "data" / "gpt2_heads.json").read_text())
    found = gpt2.attention.head_scores().run(reference["token_ids"])
    for name in ("induction", "previous_token", "duplicate_token"):
        torch.testing.assert_close(found.tensors[name], torch.tensor(reference[name]), atol=1e-4, rtol=0)
    best = gpt2.attention.head_scores().run().metadata["top"]["induction"]
    assert {(layer, head) for layer, head, _ in best} == {(5, 1), (5, 5), (6, 9), (7, 2), (7, 10)}


def test_head_scores_count_every_earlier_copy_and_say_when_there_is_none(p):
    found, a = p.attention.head_scores().run(REPEATING), p.run(REPEATING)["blocks.1.attn.hook_pattern"]
    copies = [(3, 0), (4, 1), (6, 0), (6, 3), (7, 1), (7, 4), (8, 2)]
    close(found["duplicate_token"][1], sum(a[:, q, k] for q, k in copies) / 5)
    close(found["induction"][1], sum(a[:, q, k + 1] for q, k in copies) / 5)
    with pytest.warns(rk.RikuganWarning, match="No token repeats"):
        found = p.attention.head_scores().run(IDS)
    assert found["induction"].isnan().all()
    assert found["previous_token"].isfinite().all()
    (ids,), (again,), (other,) = (p.attention.head_scores(seed=n).run().metadata["token_ids"] for n in (0, 0, 1))
    assert ids == again == [1, *ids[1:32] * 2] != other
    words = prober("llava").attention.head_scores().run(rk.Prompt("aba", sample_image()))
    assert words.metadata["repeats"] == 1


@pytest.mark.parametrize("name", [*families.LANGUAGE, *WITH_IMAGES])
def test_direct_logits_sum_to_the_logit_and_each_unit_gets_what_it_writes(name):
    p, x, at = prober(name), input_for(name), 0 if name == "vit" else -1
    found, rec = p.attention.direct_logits(neurons=True).run(x, rk.LogitDiff(3, 4)), p.run(x)
    parts = [found[part] for part in ("embedding", "bias", "attention", "mlp", "deepstack") if part in found.tensors]
    close(sum(part.sum() for part in parts), found["logit"])
    close(found["score"], rec.logits(-1)[3] - rec.logits(-1)[4])
    assert found.metadata["soft_cap"] or found["score"] == found["logit"]

    def scale(stream):
        centred = stream - stream.mean() if name in ("gpt2", "gpt_neox", "vit") else stream
        return centred.square().mean().sqrt()

    def observed(edits, norm):
        """The run, and the scale of what the norm received."""
        held = {}
        with norm.register_forward_pre_hook(lambda _, args: held.update(size=scale(args[0][0, at]))):
            run = p.run(x, edits)
        return run, held["size"]

    block, last = p.binding.parts.blocks[3], rec["blocks.3.hook_resid_post"][at]
    cases = [("head", "attn.hook_z", "hook_attn_out", block.attn_post, {"heads": [1]})]
    cases += [("neuron", "mlp.hook_post", "hook_mlp_out", block.mlp_post, {"neurons": [1]})] * (block.experts is None)
    for unit, site, output, post, selector in cases:
        norm = (post or p.binding.parts.final_norm).module
        (_, before), (run, after) = (observed(e, norm) for e in ([], [rk.Edit.zero(f"blocks.3.{site}", **selector)]))
        rest = last - rec[f"blocks.3.{output}"][at] + run[f"blocks.3.{output}"][at] * (after / before if post else 1)
        with torch.no_grad():
            raw = p.binding.parts.unembed.module(p.binding.parts.final_norm.module(rest))
        without = (raw[3] - raw[4]) / (4 if name == "granite" else 1) - found["bias"]
        close(found[unit][3, 1], found["logit"] - found["bias"] - without * scale(rest) / scale(last), 2e-4)


def test_under_a_soft_cap_the_parts_sum_to_the_logit_before_it_and_the_result_says_so():
    p = prober("gemma2")
    with pytest.warns(rk.RikuganWarning, match="before the cap"):
        found = p.attention.direct_logits().run(REPEATING)
    total = (
        found["embedding"] + found["head"].sum() + found["attention_bias"].sum() + found["mlp"].sum() + found["bias"]
    )
    logits = p.run(REPEATING).logits(-1)
    close(torch.stack([total, found["score"]]), torch.stack([found["logit"], logits.max() - logits.mean()]))
    assert total > found["score"] + 0.5
    assert (found.metadata["soft_cap"], len(found.metadata["notices"])) == (1, 1)
    assert "before the soft cap" in found.plot().axes[0].get_title()


def test_direct_logits_check_their_own_sum_and_allow_for_half_precision(llama):
    block = llama.binding.parts.blocks[1].whole.module
    with block.register_forward_hook(lambda _, __, out: out + 1), pytest.raises(rk.NumericalError, match="miss"):
        llama.attention.direct_logits().run(IDS)
    for name in ("gpt2", "gemma2"):
        found = rk.Prober(families.build(name)[0].bfloat16()).attention.direct_logits(neurons=True).run(REPEATING)
        assert {tensor.dtype for tensor in found.tensors.values()} == {torch.float32}


def test_direct_logits_of_pairs_find_gpt2s_name_movers(gpt2):
    names = [(" Mary", " John"), (" Tom", " Anna"), (" Paul", " Kate"), (" Lisa", " Mark")]
    text = "Then,{} and{} went to the {}.{} gave a drink to"
    places = ["store", "old garden", "park", "school"]
    pairs = [rk.Pair(text.format(a, b, at, b), "unused", a, b) for (a, b), at in zip(names, places, strict=True)]
    found = gpt2.attention.direct_logits().run(pairs)
    close(found["head"][2], gpt2.attention.direct_logits().run(pairs[2])["head"])
    assert {divmod(n, 12) for n in found["head_mean"].flatten().topk(3).indices.tolist()} == {(9, 9), (9, 6), (10, 0)}
    assert divmod(int(found["head_mean"].argmin()), 12) == (10, 7)
    close(found["head_mean"][9, 9] - found["head_low"][9, 9], 3.182 * found["head"][:, 9, 9].std() / 2, 1e-3)
    with pytest.raises(rk.ArgumentError, match="one-token"):
        gpt2.attention.direct_logits().run("I flew to", rk.LogitDiff(" New York", " New Delhi"))
    assert gpt2.attention.rollout().run(pairs[0].clean).metadata["sinks"] == [0]


def test_linear_layers_keep_their_numbers_are_marked_and_stop_propagation():
    p = prober("qwen3_5_text")
    for method, tensor in (
        (p.attention.profile(), "mass"),
        (p.attention.head_scores(), "induction"),
        (p.attention.direct_logits(), "head"),
        (p.attention.attribution(steps=1), "head"),
    ):
        found = method.run(REPEATING)
        assert found.labels["layer"] == ["0", "1", "2", "3"]
        assert found[tensor][:3].isnan().all()
        assert found[tensor][3].isfinite().all()
        assert list(found.metadata["missing"]) == ["0", "1", "2"]
        assert "linear-attention" in found.metadata["missing"]["0"]
    for refused in (p.attention.rollout, p.attention.relevance, lambda: p.attention.rollout([3])):
        with pytest.raises(rk.UnsupportedModelError, match="can't cross layer 0"):
            refused()
    assert [name for name in [*METHODS, "dtd"] if p.attention.why_not(name)] == ["rollout", "relevance", "dtd"]

    kinds = ["full_attention", "full_attention", "linear_attention", "full_attention"]
    p = rk.Prober(tiny.build(families.text_config("qwen3_5_text", layer_types=kinds)))
    assert "with the layers 0 to 1" in p.attention.why_not("rollout")
    first, second = ((p.run(IDS)[f"blocks.{n}.attn.hook_pattern"].mean(0) + torch.eye(9)) / 2 for n in (0, 1))
    close(p.attention.rollout(range(2), position=5).run(IDS)["map"], (second @ first)[5])


def test_a_long_prompt_is_read_in_pieces_with_the_same_numbers(llama, monkeypatch):
    ids, profile = (IDS * 7)[:60], llama.attention.profile(queries=[59, 3, 30, 31, 8], groups={"two": [2, 5]})
    whole = profile.run(ids), llama.attention.head_scores().run(ids)
    pattern = llama.run(ids)["blocks.2.attn.hook_pattern"]
    close(whole[0]["mass"][2, :, -1], pattern[:, [59, 3, 30, 31, 8]][..., [2, 5]].sum(-1).mean(1))
    monkeypatch.setattr("rikugan.core.memory.CELLS_ON_A_CPU", 1000)
    for found, expected in zip((profile.run(ids), llama.attention.head_scores().run(ids)), whole, strict=True):
        close(found.tensors, expected.tensors)
    monkeypatch.setenv("RIKUGAN_MEMORY_MB", "0.2")
    with pytest.raises(rk.MemoryBudgetError):
        llama.attention.relevance().run(ids)


METHODS = ["profile", "head_scores", "direct_logits", "rollout", "relevance", "grad_cam", "attribution"]


@pytest.mark.parametrize("method", METHODS)
def test_a_list_equals_its_inputs_alone_survives_saving_and_leaves_no_trace(method, tmp_path):
    p, reports = rk.Prober(tiny.gpt2(), tiny.tokenizer()), []
    reading, inputs = getattr(p.attention, method)(), [rk.Prompt("$a^$ b$^ abab", spans={"$^$": "abab"}), "acc"]
    reading.run(inputs, progress=reports.append).save(tmp_path)
    found, alone = rk.ProbeResult.load(tmp_path), reading.run(inputs[1])
    for name, tensor in alone.tensors.items():
        close(found[name][1][tuple(map(slice, tensor.shape))], tensor)
    for name, axes in found.axes.items():
        assert [len(found.labels[axis]) for axis in axes] == list(found[name].shape)
    assert reports[-1][:2] == (2, 2)
    found.plot().savefig(tmp_path / "figure.png", dpi=30)
    (cancel := threading.Event()).set()
    with pytest.raises(rk.CancelledError):
        reading.run(IDS, cancel=cancel)
    assert not any(module._forward_hooks or module._forward_pre_hooks for module in p.model.modules())
    assert all(weight.grad is None for weight in p.model.parameters())


def test_the_other_figures_draw_the_results_values(llama):
    def first_plot(result, name):
        (figure := result.plot(name)).draw_without_rendering()
        return figure.axes[0]

    direct = llama.attention.direct_logits(neurons=True).run(IDS)
    by_layer = first_plot(direct, "layers")
    heights = [[bar.get_height() for bar in bars] for bars in by_layer.containers[:2]]
    close(torch.tensor(heights).float(), torch.stack([direct["attention"], direct["mlp"]]))
    assert by_layer.lines[0].get_ydata()[-1] == pytest.approx(float(direct["logit"]), abs=1e-4)
    neurons, (layer, neuron) = first_plot(direct, "neurons"), divmod(int(direct["neuron"].abs().argmax()), 48)
    assert neurons.get_yticklabels()[0].get_text() == f"{layer}.{neuron}"
    assert neurons.patches[0].get_width() == direct["neuron"][layer, neuron]

    profile = llama.attention.profile().run(rk.Prompt("$^$a", spans={"$^$": "a"}))
    for name, drawn in (("mass", profile["mass"][..., 0]), ("layers", profile["by_layer"])):
        close(torch.tensor(first_plot(profile, name).images[0].get_array().data), drawn)
    assert "weight on $^$" in [plot.get_title() for plot in profile.plot("mass").axes]


def test_offloaded_weights_give_the_same_numbers_and_unreadable_ones_are_refused(tmp_path):
    p, (model, processor) = prober("vit"), families.build("vit", "eager")
    offloaded = rk.Prober(accelerate.disk_offload(model, tmp_path, execution_device=torch.device("cpu")), processor)
    for method in ("direct_logits", "dtd"):
        close(*(getattr(each.attention, method)().run(sample_image()).tensors for each in (offloaded, p)))
    model = tiny.llama()
    model.model.layers[1].mlp.down_proj.__class__ = type("Other", (torch.nn.Linear,), {"in_features": None})
    del model.model.layers[1].mlp.down_proj.in_features
    rk.Prober(model).attention.direct_logits().run(IDS)
    with pytest.raises(rk.UnsupportedModelError, match="down_proj is not one projection"):
        rk.Prober(model).attention.direct_logits(neurons=True)


def test_mistakes_are_explained(llama):
    vit, attention = prober("vit").attention, llama.attention
    for mistake, message in (
        (lambda: attention.rollout([1, 2]), r"prefix, such as all from 0 to 2"),
        (lambda: attention.rollout(position=9).run(IDS), "no position 9"),
        (lambda: attention.profile(queries="subject").run(IDS), "No positions are called"),
        (lambda: attention.profile(groups={"self": [1]}).run(IDS), "already a group"),
        (lambda: attention.profile().run(["a", ""]), "Input 1: The prompt is empty"),
        (lambda: attention.profile().run([]), "empty"),
        (lambda: attention.head_scores(length=40).run(), "at most 31"),
        (lambda: attention.relevance().run(IDS, rk.KL()), "gradient is zero"),
        (lambda: attention.attribution(steps=0), "at least 1"),
        (lambda: attention.direct_logits().run(IDS).plot("neurons"), "option neurons turned on"),
        (attention.dtd, "classifiers built like ViT"),
        (vit.head_scores, "no tokens"),
        (lambda: vit.dtd().run(sample_image(), rk.LogitDiff(1, 2)), "one class"),
    ):
        with pytest.raises(rk.RikuganError, match=message):
            mistake()
