"""`d.locate` on planted changes, against models whose weights are really swapped and against plain hooks."""

import copy

import pytest
import torch
from support import adapters, families, tiny
from support.tiny import close

import rikugan as rk
from rikugan.methods.diff.locating.mixture import WeightMixture

_IDS = torch.randint(3, 280, (16, 7), generator=torch.Generator().manual_seed(0)).tolist()
PROMPTS = [ids[: 4 + n % 4] for n, ids in enumerate(_IDS)]
CHOOSING, HELD_OUT = PROMPTS[:8], PROMPTS[8:]


def moved(model, chosen, size=0.3, seed=1):
    """A copy in which the weights that `chosen` picks from each named one have moved at random."""
    model, generator = copy.deepcopy(model), torch.Generator().manual_seed(seed)
    for name, weight in model.named_parameters():
        if (some := chosen(name, weight.data)) is not None:
            some += size * torch.randn(some.shape, generator=generator).to(some)
    return model


def everywhere(name, weight):
    return weight if ".layers." in name or ".h." in name else None


@torch.no_grad()
def next_token(model, prompts=HELD_OUT):
    found = (model(torch.tensor([ids], device=model.device), use_cache=False) for ids in prompts)
    return torch.stack([each.logits[0, -1] for each in found]).log_softmax(-1)


def share(base, tuned, mixed):
    ours = next_token(base)
    whole, left = ((x.exp() * (x - ours)).sum() for x in map(next_token, (tuned, mixed)))
    return float(1 - left / whole)


def swapped(base, tuned, *names):
    mixed = copy.deepcopy(tuned)
    mixed.load_state_dict({k: v for k, v in base.state_dict().items() if any(x in k for x in names)}, strict=False)
    return mixed


def located(base, tuned, **options):
    return rk.diff(base, tuned).locate(CHOOSING, held_out=HELD_OUT, **options)


def names(found, kind):
    return [part.name for each in found.sets if each.kind == kind for part in each.members]


def codes(found):
    return [notice.code for notice in found.description.notices]


@pytest.fixture(scope="module")
def base():
    return tiny.llama()


def test_one_mlp_is_found_and_nothing_downstream_is_blamed(base, tmp_path):
    found = located(base, moved(base, lambda name, x: x if "layers.0.mlp" in name else None))
    close(found["removed"], torch.tensor([[0.0, 1], [0, 0], [0, 0]]))
    assert not found["head_removed"].any()
    assert (found.verdict, names(found, "parts"), codes(found)) == ("localised", ["MLP 0"], [])
    assert "reverting MLP 0 removes 100% (100% to 100%)" in str(found)
    found.save(tmp_path)
    again = rk.ProbeResult.load(tmp_path)
    assert (type(again), str(again), again.sets, again.call) == (rk.DiffLocation, str(found), found.sets, found.call)
    assert all(again.plot(figure.name).axes for figure in again.description.figures)


def test_one_head_is_found(base):
    rows = {"1.self_attn.q_proj.weight": (slice(24, 36),), "1.self_attn.o_proj.weight": (slice(None), slice(24, 36))}
    tuned = moved(base, lambda name, x: next((x[at] for end, at in rows.items() if name.endswith(end)), None))
    found = located(base, tuned)
    close(found["head_removed"], torch.tensor([[0.0] * 4, [0, 0, 1, 0], [0] * 4]))
    assert "localised. On 8 held-out prompts, reverting head 1.2 removes 100%" in str(found)
    assert found.sets[1].control.value == pytest.approx(0, abs=1e-4)


def test_one_direction_is_found_beside_larger_ones_that_do_nothing():
    base = tiny.llama()
    base.model.layers[1].mlp.up_proj.weight.data[:2] = 0  # so neurons 0 and 1 are never active
    tuned, generator = copy.deepcopy(base), torch.Generator().manual_seed(1)
    writes = torch.linalg.qr(torch.randn(32, 3, generator=generator))[0] * torch.tensor([30, 20, 10])
    tuned.model.layers[1].mlp.down_proj.weight.data[:, :3] += writes.to(tiny.DEVICE)
    found = located(base, tuned)
    assert names(found, "directions") == ["direction 2 of model.layers.1.mlp.down_proj"]
    close(found["direction_removed"], torch.tensor([1.0, 0, 0]), 1e-3)
    assert "reverting direction 2 of" in str(found)


def test_a_change_everywhere_is_diffuse_and_each_cell_is_what_swapping_gives(base):
    tuned = moved(base, lambda name, x: x, 0.03)
    before = copy.deepcopy(tuned.state_dict())
    found = located(base, tuned, head_layers=2)
    assert (found.verdict, codes(found)) == ("diffuse", ["diffuse_change"])
    assert str(found).startswith("The change is diffuse.")
    for layer in range(3):
        for part, own in enumerate((("input_layernorm", "self_attn"), ("post_attention_layernorm", "mlp"))):
            mixed = swapped(base, tuned, *(f"layers.{layer}.{name}" for name in own))
            assert float(found["removed"][layer, part]) == pytest.approx(share(base, tuned, mixed), abs=1e-3)
    outer = [share(base, tuned, swapped(base, tuned, *x)) for x in (["embed_tokens"], ["model.norm", "lm_head"])]
    assert found["outer_removed"].tolist() == pytest.approx(outer, abs=1e-3)
    assert (found["removed_low"] < found["removed"]).all()
    assert (found["removed_high"] > found["removed"]).all()

    measured = found["head_removed"][:, 1].isfinite()
    (layer, _), (unmeasured,) = (x.nonzero()[:, 0].tolist() for x in (measured, ~measured))
    assert found["removed"][unmeasured, 0].isfinite()
    mixed, theirs, z = copy.deepcopy(tuned), copy.deepcopy(base.model.layers[layer].self_attn), []
    ours = mixed.model.layers[layer].self_attn
    ours.o_proj.weight.data[:, 12:24] = theirs.o_proj.weight.data[:, 12:24]
    theirs.o_proj.register_forward_pre_hook(lambda _, x: z.append(x[0]))
    ours.register_forward_pre_hook(lambda _, x, given: theirs(**given) and None, with_kwargs=True)
    ours.o_proj.register_forward_pre_hook(
        lambda _, x: torch.cat([x[0][..., :12], z[-1][..., 12:24], x[0][..., 24:]], -1)
    )
    assert float(found["head_removed"][layer, 1]) == pytest.approx(share(base, tuned, mixed), abs=1e-3)

    mixed = copy.deepcopy(tuned)
    for part in found.sets[2].members:
        old, new, own = (model.get_submodule(part.path).weight.data for model in (base, tuned, mixed))
        left, sizes, right = torch.linalg.svd((new - old).cpu())
        own -= (sizes[part.index] * torch.outer(left[:, part.index], right[part.index])).to(own)
    assert found.sets[2].removed.value == pytest.approx(share(base, tuned, mixed), abs=1e-3)
    assert all(torch.equal(x, before[name]) for name, x in tuned.state_dict().items())
    assert all(x.grad is None for x in tuned.parameters())


def test_a_set_that_holds_only_where_it_was_chosen_is_not_called_localised(base):
    tuned = moved(base, lambda name, x: x[290] if "embed" in name else everywhere(name, x), 0.01)
    tuned.model.embed_tokens.weight.data[290] *= -1
    found = rk.diff(base, tuned).locate(
        [[*x, 290] for x in CHOOSING], held_out=HELD_OUT, head_layers=0, directions=False
    )
    assert (names(found, "parts"), found.sets[0].removed.value, found.sets[0].holds) == (["the input"], 0, False)
    assert found.verdict != "localised"


def test_a_metric_of_several_tokens_on_an_adapter():
    adapted, base = adapters.adapted(), tiny.llama()
    tuned = adapters.merged(adapted)
    found = rk.diff(adapted).locate(CHOOSING, rk.LogProb((7, 9)), held_out=HELD_OUT, head_layers=0, directions=False)
    was, now, mixed = (
        float((next_token(x)[:, 7] + next_token(x, [[*ids, 7] for ids in HELD_OUT])[:, 9]).mean())
        for x in (base, tuned, swapped(base, tuned, "layers.1.mlp"))
    )
    assert found.metadata["gap"] == pytest.approx(now - was, abs=1e-3)
    assert float(found["removed"][1, 1]) == pytest.approx((now - mixed) / (now - was), rel=1e-2)


def test_a_difference_that_lies_in_the_config_is_not_called_diffuse(base):
    found = located(base, tiny.llama(rms_norm_eps=0.1))
    assert (found.verdict, codes(found)) == ("unclear", ["unclear_change", "not_in_the_weights"])


@pytest.mark.parametrize("name", ["gpt2", "gpt_oss"])
def test_in_other_layouts_all_heads_are_their_attention(name):
    base, tokenizer = families.build(name)
    attention = rk.Prober(base, tokenizer).binding.parts.blocks[1].attn.path
    tuned = moved(base, lambda x, weight: weight if x.startswith(attention) and not x.endswith("bias") else None)
    mixture = WeightMixture(rk.diff(base, tuned)._pair())
    with mixture.reverting(mixture.heads_of(1)):
        close(next_token(mixture.binding.model), next_token(base))
    assert names(located(base, tuned, directions=False), "parts") == ["attention 1"]


def test_chats_are_prompts_and_mistakes_are_named(base):
    d = rk.diff(rk.Prober(base, tiny.tokenizer()), moved(base, lambda name, x: x if "lm_head" in name else None))
    chats = [[{"role": "user", "content": x}] for x in ("a", "b", "cab", "bad")]
    assert names(d.locate(chats, directions=False), "parts") == ["the output"]
    for options, message in (
        ({"prompts": chats[:3]}, "at least 2"),
        ({"prompts": chats, "held_out": chats[:2]}, "Prompts 0 and 4 are the same"),
        ({"prompts": chats, "held_out": 2}, "between 0 and 1"),
        ({"prompts": chats, "metric": [rk.Logit(3)]}, "4 prompts in all and 1 metrics"),
    ):
        with pytest.raises(rk.ArgumentError, match=message):
            d.locate(**options)
    with d.tuned.model.register_forward_hook(lambda *_: None), pytest.raises(rk.ArgumentError, match="has hooks"):
        d.locate(chats)
