"""Every method on text encoders with each kind of head, against plain hooks on the transformers model."""

import pytest
import torch
from support import encoders
from support.tiny import close

import rikugan as rk
from rikugan.methods.registry.catalog import method_named
from rikugan.views.inspector import inspect
from rikugan.views.schema import Unit

CLEAN, CORRUPT = "the [[answer:[MASK] ]]sat on the big mat.", "the [[answer:[MASK] ]]sat on the red cat."
SHORT, SHORT_TOO = "a big [[answer:[MASK] ]]flew", "a bad [[answer:[MASK] ]]flew"
KINDS = [
    ("bert", "fill-mask"),
    pytest.param(("modernbert", "classify-text"), marks=pytest.mark.slow),
    pytest.param(("bert", "embed"), marks=pytest.mark.slow),
    pytest.param(("bert", "classify-text"), marks=pytest.mark.slow),
    pytest.param(("distilbert", "classify-tokens"), marks=pytest.mark.slow),
]
pytestmark = pytest.mark.filterwarnings("ignore::rikugan.core.errors.RikuganWarning")


class Case:
    """A model with a metric, and the same number from transformers alone."""

    def __init__(self, model_type, task):
        self.task, self.p = task, rk.Prober(*encoders.build(model_type, task))
        self.model, self.blocks = self.p.model, self.p.binding.parts.blocks
        self.x, self.other, self.short, self.short_too = map(rk.Prompt.marked, (CLEAN, CORRUPT, SHORT, SHORT_TOO))
        self.answers = ("cat", "dog") if task == "fill-mask" else ("good", "bad")
        self.metric = rk.Similarity("a bird flew") if task == "embed" else rk.LogitDiff(*self.answers)

    def ids(self, x):
        return self.p.binding.vocabulary.tokenizer(getattr(x, "text", x))["input_ids"]

    def output(self, x, hooks=()):
        handles = [module.register_forward_pre_hook(hook) for module, hook in hooks]
        try:
            found = encoders.plain(self.model, self.ids(x))
        finally:
            for handle in handles:
                handle.remove()
        return found[self.ids(x).index(4)] if found.ndim == 2 else found

    def score(self, x, hooks=()):
        found = self.output(x, hooks)
        if self.task == "embed":
            return torch.cosine_similarity(found, self.output("a bird flew"), 0)
        right, wrong = (encoders.PIECES.index(a) for a in self.answers) if self.task == "fill-mask" else (2, 0)
        return found[right] - found[wrong]

    def input_of(self, module, x):
        seen = []
        self.output(x, [(module, lambda _, args: seen.append(args[0].clone()))])
        return seen[0]

    def replacing(self, module, cells, values):
        def hook(_, args):
            changed = args[0].clone()
            changed[cells] = values if isinstance(values, int) else values[cells]
            return (changed, *args[1:])

        return module, hook

    def head(self, layer, head, values=0):
        return self.replacing(self.blocks[layer].o_proj.module, (..., slice(8 * head, 8 * head + 8)), values)


@pytest.fixture(scope="module", params=KINDS, ids="-".join)
def c(request):
    return Case(*request.param)


def test_ablating_heads_of_prompts_of_two_lengths(c):
    prompts = [c.x, c.short]
    found = c.p.causal.ablate().run(prompts, c.metric)["score"]
    expected = [[[c.score(x, [c.head(layer, head)]) for head in range(4)] for layer in range(3)] for x in prompts]
    close(found, torch.tensor(expected), 2e-4)


def test_a_mean_ablation_takes_the_first_token_from_whole_prompts(c):
    module, reference = c.blocks[1].o_proj.module, [c.other, c.short]
    seen = [c.input_of(module, x)[0] for x in reference]
    first, later = torch.stack([z[0] for z in seen]).mean(0), torch.cat([z[1:] for z in seen]).mean(0)
    mean = torch.stack([first, *[later] * (len(c.ids(c.x)) - 1)])[None]
    found = c.p.causal.ablate(layers=[1], mode="mean").run(c.x, c.metric, reference=reference)["score"][0, 0]
    close(found, torch.stack([c.score(c.x, [c.head(1, head, mean)]) for head in range(4)]), 2e-4)


def test_patching_reaches_the_tokens_before_the_first_that_differs(c):
    pair, wholes = rk.Pair(c.x, c.other), [block.whole.module for block in c.blocks]
    found = c.p.causal.patch().run(pair, metric=c.metric)["score"][0]
    clean = [c.input_of(module, c.x) for module in wholes]
    expected = [
        [c.score(c.other, [c.replacing(module, (0, at), values)]) for at in range(values.shape[1])]
        for module, values in zip(wholes, clean, strict=True)
    ]
    close(found, torch.tensor(expected), 2e-4)
    assert (found[1:, :3] != found[0, 0]).all()


def test_gradients_of_a_padded_batch_equal_those_of_each_prompt(c):
    site = "blocks.1.hook_resid_mid"
    together = c.p.grad([c.x, c.short], c.metric, site)
    close(together["score"], torch.stack([c.score(c.x), c.score(c.short)]), 2e-4)
    close(together[site], torch.cat([c.p.grad(x, c.metric, site)[site] for x in (c.x, c.short)]), 2e-4)


def test_attribution_patching_is_gradient_times_difference(c):
    site, pairs = "blocks.1.attn.hook_z", [rk.Pair(c.x, c.other), rk.Pair(c.short, c.short_too)]
    found = c.p.causal.attribution_patch(layers=[1], confirm=0).run(pairs, metric=c.metric)["effect"][:, 0]
    for effects, pair in zip(found, pairs, strict=True):
        change = c.p.run(pair.clean)[site] - c.p.run(pair.corrupt)[site]
        close(effects, (change * c.p.grad(pair.corrupt, c.metric, site)[site]).sum((0, 2)), 2e-4)


def test_a_knockout_hides_a_key_from_the_tokens_before_it_too(c):
    mask = torch.ones(1, len(c.ids(c.x)), dtype=torch.long).index_fill(1, torch.tensor(6), 0)
    edited = c.p.run(c.x, c.p.causal.knockout([6]).edits(c.x))
    hidden = encoders.plain(c.model.base_model, c.ids(c.x), attention_mask=mask.to(c.model.device))
    close(edited["ln_final.hook_normalized"].mean(0), hidden, 2e-4)


def test_a_whys_scores_add_up_and_its_proof_is_what_the_model_does(c):
    target = "a bird flew" if c.task == "embed" else None
    why = c.p.why(c.x, target)
    close(why["token"].sum() + why["bias"], why["linear"], 2e-3)
    assert why["token"][3:].abs().min() > 0, "Later tokens count."
    output = c.output(c.x)
    before = c.score(c.x).clamp(min=0) if c.task == "embed" else output.softmax(-1).max()
    assert why.question.prob == pytest.approx(float(before), abs=1e-4)
    if c.task == "embed":
        close(why["linear"], c.score(c.x), 1e-3)
    hooks = [c.replacing(c.blocks[x.layer].mlp_down.module, (0, x.position, x.index), 0) for x in why.culprits]
    after = c.score(c.x, hooks).clamp(min=0) if c.task == "embed" else c.output(c.x, hooks).softmax(-1)[output.argmax()]
    assert why.metadata["prob_without"] == pytest.approx(float(after), abs=1e-4)
    assert why.graph(nodes=8).named().nodes[-1].part.position == c.p.run(c.x).answer_position
    assert str(why)


def test_maps_and_lenses_read_where_the_answer_is(c):
    rec = c.p.run(c.x)
    read = list(range(rec.n_positions)) if c.p.shape.pooling else [rec.answer_position]
    for method in (c.p.attention.relevance(), c.p.attention.grad_cam(), c.p.attention.attribution(steps=2)):
        found = method.run(c.x, c.metric)
        close(found["score"], c.score(c.x), 2e-4)
        assert found.metadata["read"] == read
    rolled = torch.eye(rec.n_positions)
    for layer in range(3):
        rolled = (rec[f"blocks.{layer}.attn.hook_pattern"].mean(0) + torch.eye(rec.n_positions)) / 2 @ rolled
    close(c.p.attention.rollout().run(c.x)["map"], rolled[read].mean(0))
    nearest = c.p.lens.embed(layers=[0], top_k=1).run(c.x)["top_ids"][0, :, 0]
    table = c.model.get_input_embeddings().weight.cpu()
    assert torch.equal(nearest, torch.cosine_similarity(rec["blocks.0.hook_resid_post"][:, None], table, -1).argmax(1))
    if not c.p.shape.pooling:
        close(c.p.lens.logit().run(c.x)["probs"][-1, read[0], 0], c.output(c.x).softmax(-1).max(), 2e-4)
    assert inspect(rec, Unit(kind="neuron", layer=1, index=3)).position == rec.answer_position


def test_direct_logits_sum_to_the_models_own_or_are_refused(c):
    if c.p.shape.pooling:
        assert "Use Why" in method_named("direct_logits").refusal(c.p.binding)
        return
    found = c.p.attention.direct_logits().run(c.x, c.metric)
    close(found["embedding"] + found["bias"] + found["attention"].sum() + found["mlp"].sum(), c.score(c.x), 1e-3)


def test_the_inspector_gives_a_last_neurons_effect_through_the_head(c):
    rec, at, neuron = c.p.run(c.x), 0 if c.task == "classify-text" and not c.p.shape.pooling else 2, 3
    promoted = inspect(rec, Unit(kind="neuron", layer=2, index=neuron), at).connections.promoted
    if c.task == "embed":
        assert not promoted
        return
    down = c.blocks[2].mlp_down.module
    values = c.input_of(down, c.x)
    up, less = (c.output(c.x, [c.replacing(down, (0, at, neuron), values * x)]) for x in (1.05, 0.95))
    effects = (up - less - (up - less).mean()) / 0.1
    found = (
        effects[c.p.binding.vocabulary.token_id(promoted[0].token, len(effects))]
        if len(effects) == 3
        else effects.max()
    )
    assert promoted[0].effect == pytest.approx(float(found), abs=0.3 * float(effects.abs().max())), "Norms are held."


def test_circuits_are_right_or_refused(c):
    pairs = [rk.Pair(c.x, c.other), rk.Pair(c.short, c.short_too)]
    if not c.p.shape.additive:
        assert method_named("circuit").refusal(c.p.binding)
        return
    circuit = c.p.causal.eap_ig(2).discover(pairs, metric=c.metric, held_out=0)
    close(circuit["clean_score"], torch.stack([c.score(pair.clean) for pair in pairs]), 2e-4)
    close(circuit["corrupt_score"], torch.stack([c.score(pair.corrupt) for pair in pairs]), 2e-4)


def test_the_other_methods_run_and_those_of_the_next_token_say_why_not(c):
    p = c.p
    assert p.attention.head_scores().run().metadata["token_ids"][0][-1] == 3
    assert p.attention.profile().run(c.x)["entropy"].isfinite().all()
    vector, site = p.steering_vector("good", "bad", [1]), "blocks.1.hook_resid_post"
    close(vector.vectors[1], p.run("good")[site][1] - p.run("bad")[site][1])
    steered = p.causal.steer(vector, strengths=[0, 2]).run(c.x, c.metric)["score"]
    close(steered[0, 0, 0], c.score(c.x), 2e-4)
    assert p.causal.path("2.1.q").sweep(rk.Pair(c.x, c.other), metric=c.metric)["effect"].nan_to_num(0).any()
    assert p.causal.ablate(mode="resample").run(c.x, c.metric)["effect"].any()
    for lens in (p.lens.tuned, p.lens.jacobian, p.lens.patchscope):
        with pytest.raises(rk.UnsupportedModelError, match=p.shape.traits.noun):
            lens()
    with pytest.raises(rk.ArgumentError, match="can't generate"):
        p.generate(c.x)


def test_indexes_and_dictionaries_read_windows_as_the_model_reads_a_text(c, tmp_path):
    texts, site = ["the cat sat on the big red mat and a bird flew", "a dog ran"], "blocks.1.mlp.hook_post"
    corpus = rk.Corpus(texts, window=8)
    windows = list(corpus.windows(c.p))
    assert {(window[0], window[-1]) for window in windows} == {(2, 3)}
    assert [t for window in windows for t in window[1:-1]] == [t for text in texts for t in c.ids(text)[1:-1]]
    index = c.p.index(site, corpus, tmp_path / "a.index", progress=False)
    values = torch.cat([c.p.run(window)[site][1:-1] for window in windows])
    assert index.unit(5).top[0].activation == pytest.approx(float(values[:, 5].max()), abs=5e-3)
    sae = c.p.sae.topk("blocks.1.hook_resid_post", 16, 4).fit(corpus, tokens=256, batch=16, progress=False)
    assert sae.quality.spliced_loss is not None
    assert {*sae.profile(corpus, progress=False).metadata["max_tokens"]} <= {
        None,
        *c.p.binding.labels(range(5, 86), None),
    }
