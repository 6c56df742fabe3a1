"""A why's culprits and controls, against plain hooks on the transformers model."""

import threading
from contextlib import ExitStack, contextmanager
from dataclasses import replace

import numpy as np
import pytest
import torch
from PIL import Image
from support import families, tiny

import rikugan as rk
from rikugan.data import neutral
from rikugan.engine import planning
from rikugan.methods.why.proof import controls
from rikugan.methods.why.proof.proving import proof_of
from rikugan.methods.why.proof.trials import RemovalTrials
from rikugan.methods.why.proof.units import UnitPool, own_units

pytestmark = pytest.mark.filterwarnings("ignore::rikugan.RikuganWarning")
IDS = tiny.IDS


@pytest.fixture(scope="module")
def llama():
    return rk.Prober(tiny.llama(), tiny.tokenizer())


@pytest.fixture(scope="module")
def proved(llama):
    return llama.why(IDS)


def module_of(p, part):
    block = p.binding.parts.blocks[part.layer]
    return {"neuron": block.mlp_down, "head": block.o_proj, "expert": block.experts}[part.kind].module


@contextmanager
def removing(p, parts, at=None):
    def zero(part, args):
        position = at or part.position
        if part.kind == "expert":
            stream, chosen, weights = args
            weights = weights.clone()
            weights[position] *= chosen[position] != part.index
            return stream, chosen, weights
        x, width = args[0].clone(), p.shape.layers[part.layer].d_head if part.kind == "head" else 1
        x[0, position, part.index * width : (part.index + 1) * width] = 0
        return (x,)

    with ExitStack() as hooks, torch.no_grad():
        for part in parts:
            hooks.enter_context(module_of(p, part).register_forward_pre_hook(lambda _, args, x=part: zero(x, args)))
        yield


def probs(p, ids, parts=(), at=None):
    with removing(p, parts, at):
        return p.model(torch.tensor([ids], device=p.model.device)).logits[0].float().softmax(-1).cpu()


def neurons(p, ids, layer, parts=()):
    seen = []
    down = p.model.model.layers[layer].mlp.down_proj
    with down.register_forward_pre_hook(lambda _, args: seen.append(args[0][0])):
        probs(p, ids, parts)
    return seen[0]


def require_proved(why, without, tolerance=1e-3):
    assert why.proof.found
    assert why.metadata["prob_without"] == pytest.approx(float(without), rel=tolerance)
    assert why.metadata["prob_without"] <= why.metadata["prob"] / 10


def test_without_the_culprits_the_answer_is_ten_times_less_likely(llama, proved):
    target, proof, without = proved.metadata["target_id"], proved.proof, probs(llama, IDS, proved.culprits)[-1]
    require_proved(proved, without[target])
    require_proved(proved, llama.run(IDS, edits=proved.edits).logits(-1).softmax(-1)[target])
    assert [each.id for each in proof.instead] == without.topk(5).indices.tolist()
    assert proof.candidates == 3 * 8 * 48
    assert [trial.size for trial in proof.curve][:: len(proof.curve) - 1] == [0, len(proof.culprits)]
    for size, prob in ((trial.size, trial.prob) for trial in proof.curve):
        assert prob == pytest.approx(float(probs(llama, IDS, proof.culprits[:size])[-1, target]), rel=1e-3)


def test_each_culprit_is_needed_and_the_most_needed_comes_first(llama, proved):
    target, culprits = proved.metadata["target_id"], proved.culprits
    with_one_back = [float(probs(llama, IDS, {*culprits} - {part})[-1, target]) for part in culprits]
    assert proved.proof.each_needed
    assert min(with_one_back) > proved.metadata["prob"] / 10
    assert with_one_back == sorted(with_one_back, reverse=True)


def test_a_proof_can_follow_the_scores(llama, proved):
    scored = llama.why(IDS, prove=False)
    later = scored.prove()
    assert (scored.proof, later.proof) == (None, proved.proof)
    assert repr(later.call) == f"p.why({IDS}, prove=False).prove()"
    with pytest.raises(rk.ArgumentError, match="'neurons' or 'heads'"):
        scored.prove("head")


def test_heads_can_be_the_culprits(llama, proved):
    why = proved.prove(parts="heads")
    assert {part.kind for part in why.culprits} == {"head"}
    require_proved(why, probs(llama, IDS, why.culprits)[-1, why.metadata["target_id"]])
    assert repr(why.call).endswith(".prove(parts='heads')")


def test_random_parts_are_as_many_as_large_and_at_the_same_tokens(llama, proved):
    def size(part):
        written = llama.model.model.layers[part.layer].mlp.down_proj.weight[:, part.index].detach()
        return float(neurons(llama, IDS, part.layer)[part.position, part.index].abs() * written.norm())

    trials = RemovalTrials(proved._subject, UnitPool(own_units(llama.binding, "neurons")), None, lambda _: None, None)
    draws, proof = controls.random_sets(trials, proved.culprits).draws, proved.proof
    assert len({frozenset(draw) for draw in draws}) == len(proof.random_probs) == 5
    for draw, prob in zip(draws, proof.random_probs, strict=True):
        assert [part.position for part in draw] == [part.position for part in proof.culprits]
        assert len({*draw, *proof.culprits}) == 2 * len(draw)
        assert prob == pytest.approx(float(probs(llama, IDS, draw)[-1, proved.metadata["target_id"]]), rel=1e-3)
    ratio = sum(size(part) for draw in draws for part in draw) / 5 / sum(map(size, proof.culprits))
    assert proof.random_size == pytest.approx(ratio, rel=1e-3)
    typical = np.median([size(proof.culprits[0].model_copy(update={"index": index})) for index in range(48)])
    assert np.median([size(part) for part in draws[0]]) > 3 * typical


def test_unrelated_text_is_read_with_the_same_units_off_at_every_token(llama, proved):
    ids = llama.processor.encode(neutral.SENTENCES[0])[:33]
    before, after = probs(llama, ids)[1:], probs(llama, ids, proved.culprits, slice(1, None))[1:]
    assert proved.proof.unrelated_kl == pytest.approx(float((before * (before / after).log()).sum(-1).mean()), rel=1e-3)
    assert rk.Prober(llama.model).why(IDS).proof.unrelated_kl is None


def test_with_a_rival_it_is_still_the_target_that_falls(llama, proved):
    target, rival = (each.id for each in proved.question.likeliest[:2])
    why = llama.why(IDS, target, rival)
    without = probs(llama, IDS, why.culprits)[-1]
    require_proved(why, without[target])
    assert why.proof.against_prob_without == pytest.approx(float(without[rival]), rel=1e-3)


def test_several_tokens_fall_together_by_parts_in_the_prompt(llama):
    first, second = llama.generate(IDS, 2, temperature=0).token_ids[-2:]
    why = llama.why(IDS, [first, second])
    before, after = (probs(llama, [*IDS, first], parts)[[-2, -1], [first, second]] for parts in ([], why.culprits))
    require_proved(why, after.prod())
    assert why.proof.instead_at == (after / before).argmin()
    assert max(part.position for part in why.culprits) < len(IDS)


def test_the_proof_is_made_under_edits_that_reach_past_its_tokens(llama):
    rec = llama.generate(IDS, 5, temperature=0, edits=rk.Edit.scale("blocks.1.hook_mlp_out", -2.0, positions=[8, 12]))
    why = llama.why(rec, position=8)
    mlp, factors = llama.model.model.layers[1].mlp, torch.tensor([1.0] * 8 + [-2.0], device=llama.model.device)
    with mlp.register_forward_hook(lambda _, args, y: y * factors[:, None]):
        without = probs(llama, IDS, why.culprits)[-1, rec.token_ids[9]]
    require_proved(why, without)


def test_where_nothing_can_be_proved_it_says_why(llama):
    assert llama.why([5]).proof.failure == "no_parts"
    sure = rk.Prober(tiny.llama(), tiny.tokenizer())
    sure.model.lm_head.bias = torch.nn.Parameter(50.0 * (torch.arange(tiny.VOCAB, device=sure.model.device) == 7))
    unlikely, certain = sure.why(IDS, 9), sure.why(IDS)
    assert (unlikely.proof.failure, unlikely.proof.tried) == ("unlikely", 0)
    assert "too unlikely" in str(unlikely)
    assert (certain.proof.found, certain.proof.failure, certain.edits) == (False, "no_small_set", [])
    assert certain.proof.tried > 100
    assert certain.metadata["prob_without"] == pytest.approx(certain.metadata["prob"])


def planted(layer, position, size, direction):
    """A model whose neuron 0 is on at one position alone."""
    model = tiny.llama()
    down = model.model.layers[layer].mlp.down_proj
    with torch.no_grad():
        down.weight[:, 0] = direction(model) / direction(model).norm()
    cell = rk.WhyPart(kind="neuron", layer=layer, position=position, index=0)
    values = size * (torch.arange(len(IDS)) == position)[:, None]
    return rk.Prober(model, tiny.tokenizer()), rk.Edit.set(f"blocks.{layer}.mlp.hook_post", values, neurons=[0]), cell


@pytest.mark.parametrize("layer", [0, 2])
def test_one_neuron_that_writes_the_answer_is_the_one_culprit(layer):
    p, edit, cell = planted(layer, 8, 60.0, lambda model: model.lm_head.weight[7] * model.model.norm.weight)
    why = p.why(IDS, edits=edit)
    assert (why.metadata["target_id"], why.culprits) == (7, [cell])


def test_a_later_attention_sink_is_not_blamed():
    p, edit, _ = planted(1, 4, 1000.0, lambda model: model.model.embed_tokens.weight[9])
    why = p.why(IDS, edits=edit)
    assert why.proof.candidates == 3 * 7 * 48
    assert 4 not in [part.position for part in why.culprits]


def test_a_massive_early_neuron_is_not_blamed_though_its_removal_does_much(monkeypatch):
    p, edit, cell = planted(0, 8, 15.0, lambda model: model.model.embed_tokens.weight[9])
    why = p.why(IDS, edits=edit)
    without = p.run(IDS, edits=[edit, rk.Edit.zero(edit.site, [8], neurons=[0])]).logits(-1).softmax(-1)
    assert without[why.metadata["target_id"]] < why.metadata["prob"] / 5
    assert why.score_of(cell) > 0
    assert cell not in why.culprits
    monkeypatch.setattr("rikugan.methods.why.proof.blaming._MASSIVE", torch.inf)
    assert cell in why.prove().culprits


@pytest.mark.parametrize(("family", "kinds"), [("mixtral", {"expert"}), ("qwen3_5_text", {"neuron"})])
def test_experts_and_linear_attention(family, kinds):
    p = rk.Prober(*families.build(family))
    why = p.why(IDS)
    assert {part.kind for part in why.culprits} == kinds
    require_proved(why, probs(p, IDS, why.culprits)[-1, why.metadata["target_id"]])


@pytest.mark.parametrize("family", ["vit", "llava"])
def test_images(family):
    p = rk.Prober(*families.build(family))
    if family == "vit":
        with torch.no_grad():
            p.model.classifier.weight *= 4
    image = Image.fromarray(np.random.default_rng(0).integers(0, 256, (16, 16, 3), dtype=np.uint8))
    x = image if family == "vit" else rk.Prompt("a b", image=image)
    why = p.why(x)
    with removing(p, why.culprits):
        without = p.run(x).logits(0 if family == "vit" else -1).softmax(-1)
    require_proved(why, without[why.metadata["target_id"]])
    assert why.proof.unrelated_kl > 0


def test_in_bfloat16_an_ordinary_run_gives_the_same_number():
    p = rk.Prober(tiny.llama().bfloat16(), tiny.tokenizer())
    why = p.why(IDS)
    require_proved(why, probs(p, IDS, why.culprits)[-1, why.metadata["target_id"]], 0.05)
    require_proved(why, p.run(IDS, edits=why.edits).logits(-1).softmax(-1)[why.metadata["target_id"]], 0.01)


def test_a_prompt_whose_graph_wont_fit_is_proved_with_the_linearised_pass_alone(llama, monkeypatch):
    monkeypatch.setattr(planning, "graph_fits", lambda *args, **options: False)
    why = llama.why(IDS)
    require_proved(why, probs(llama, IDS, why.culprits)[-1, why.metadata["target_id"]])
    assert len(why.culprits) < 20


def test_of_a_part_it_is_the_activation_that_falls(llama, proved):
    before = neurons(llama, IDS, 2)[8]
    part = rk.WhyPart(kind="neuron", layer=2, position=8, index=int(before.argmin()))
    proof = proof_of(replace(proved._subject, part=part), own_units(llama.binding, "neurons"))
    share = float(neurons(llama, IDS, 2, proof.culprits)[8, part.index] / before[part.index])
    assert {culprit.layer for culprit in proof.culprits} <= {0, 1}
    assert proof.found
    assert proof.prob_without == pytest.approx(max(0, share), abs=1e-4)
    assert share <= 0.1


def test_it_reports_progress_and_stops_when_cancelled(proved):
    stop, done = threading.Event(), []

    def report(state):
        done.append(state.done / state.total)
        if len(done) == 4:
            stop.set()

    with pytest.raises(rk.CancelledError):
        proved.prove(progress=report, cancel=stop)
    assert len(done) == 4
    assert 0 == done[0] < done[1] < done[2] < done[3] < 1
