"""Every kind of batched job halves its batch when the device is full, and finds what it would have found."""

import gc
import weakref
from itertools import chain

import pytest
import torch
from support import tiny
from support.indexing import SITE, dictionary, documents, same

import rikugan as rk
from rikugan.core import memory
from rikugan.engine import planning
from rikugan.methods.index.scanning import Scan
from rikugan.methods.sae.dictionary import Dictionary
from rikugan.model.binding.binding import Binding
from rikugan.server.errors import problem, status_of

pytestmark = pytest.mark.filterwarnings("ignore::rikugan.RikuganWarning")
STREAM = "blocks.1.hook_resid_post"
WINDOWS = torch.randint(3, 280, (24, 12), generator=torch.Generator().manual_seed(0)).tolist()
PROMPTS = [window[: 5 + number % 4] for number, window in enumerate(WINDOWS[:7])]
OTHERS = [[*prompt[:2], 9, *prompt[3:]] for prompt in PROMPTS]
METRIC = rk.LogitDiff(40, 41)
FULL = torch.OutOfMemoryError("CUDA out of memory. Tried to allocate 2.00 GiB. GPU 0 has a total capacity of 8 GiB.")


@pytest.fixture(scope="module")
def model():
    return rk.Prober(tiny.llama(), tiny.tokenizer())


@pytest.fixture
def full_above(monkeypatch):
    """Makes a method fail for more than so many rows, once it has done its work. Gives the sizes that failed."""

    def limit(most, owner=Binding, name="plain_forward", rows=lambda feed: len(feed.ids)):
        real, failed = getattr(owner, name), []

        def limited(self, given, *more, **options):
            try:
                return real(self, given, *more, **options)
            finally:
                if rows(given) > most:
                    failed.append(rows(given))
                    raise torch.OutOfMemoryError(*FULL.args)

        monkeypatch.setattr(owner, name, limited)
        return failed

    return limit


def trained(p):
    sae = p.sae.topk(STREAM, 16, 3).fit(rk.Corpus(WINDOWS), tokens=256, batch=32, buffer=100, held_out=PROMPTS)
    figures = {name: torch.tensor(getattr(sae.quality, name)) for name in ("explained_variance", "l0", "spliced_loss")}
    return {**sae.dictionary.tensors, **figures, **sae.profile(rk.Corpus(WINDOWS)).tensors}


JOBS = {
    "collect": lambda p: (
        p.collect(PROMPTS, [STREAM, "attn.hook_pattern"], [1, -1], edits=rk.Edit.scale(SITE, 2.0, -2)).tensors
    ),
    "grad": lambda p: p.grad(PROMPTS, rk.LogitDiff("cd", "xyz"), [STREAM, "attn.hook_pattern"]).tensors,
    "dictionary": trained,
    "jacobian lens": lambda p: dict(p.lens.jacobian([0, 1]).fit(rk.Corpus(WINDOWS[:2]), skip_first=2).matrices),
    "steering vector": lambda p: p.steering_vector(PROMPTS, OTHERS, [0, 2], positions=slice(1, None)).vectors,
    "patchscope": lambda p: {"probs": p.lens.patchscope([1], slice(None), target="a a").run(PROMPTS[0])["top_probs"]},
    "attribution patching": lambda p: {
        "effect": p.causal.attribution_patch(confirm=0).run(PROMPTS, OTHERS, METRIC)["effect"]
    },
    "sweep": lambda p: {"effect": p.sweep(PROMPTS, [rk.Edit.skip(1)], METRIC)["effect"]},
    "circuit": lambda p: (
        p.causal.eap_ig(3).discover(PROMPTS, OTHERS, METRIC, held_out=0, sizes=[0, 1.0], selection="magnitude").tensors
        | {"order": None, "joins": None}
    ),
}


@pytest.mark.parametrize("job", JOBS)
def test_a_job_halves_its_batch_and_finds_the_same(model, full_above, job):
    expected, failed = JOBS[job](model), full_above(2)
    torch.testing.assert_close(JOBS[job](model), expected, atol=2e-4, rtol=2e-4, equal_nan=True)
    assert failed


def test_a_growing_circuit_halves_its_batch_and_counts_each_pass_once(model, full_above):
    failed, reports = full_above(2), []
    method = model.causal.eap_ig(2)
    method.discover(PROMPTS[:4], OTHERS[:4], METRIC, held_out=0, sizes=[9], selection="grown", progress=reports.append)
    assert failed
    assert max(report.done for report in reports) == reports[-1].done == reports[-1].total


@pytest.mark.parametrize("units", [SITE, dictionary()], ids=["neurons", "features"])
@pytest.mark.slow
def test_an_index_halves_its_passes_and_its_shards_and_resumes(model, full_above, units, tmp_path):
    docs = documents()
    expected = model.index(units, rk.Corpus(docs), tmp_path / "whole")
    passes, shards = full_above(3), full_above(100, Scan, "_samples", lambda seen: len(seen.values))
    model.index(units, rk.Corpus(docs[:9]), tmp_path / "halved")
    same(model.index(units, rk.Corpus(docs), tmp_path / "halved"), expected)
    assert passes
    assert shards


@pytest.mark.slow
def test_a_dictionarys_codes_and_prunings_logits_are_made_in_smaller_pieces(model, full_above):
    sae = model.sae.topk(STREAM, 16, 3).fit(rk.Corpus(WINDOWS), tokens=64, batch=32)

    def found():
        return sae.profile(rk.Corpus(WINDOWS)).tensors, model.prune.damage(rk.Corpus(WINDOWS[:2])).tensors

    expected, failed = found(), [full_above(4, Dictionary, "encode", len), full_above(4, Binding, "decode", len)]
    torch.testing.assert_close(found(), expected, atol=1e-4, rtol=1e-4, equal_nan=True)
    assert all(failed)


@pytest.mark.parametrize("job", JOBS)
def test_a_batch_of_one_that_does_not_fit_is_refused_with_advice(model, full_above, job):
    full_above(0)
    with pytest.raises(
        rk.MemoryBudgetError, match=r"ran out of memory \(CUDA out of memory. Tried to allocate 2.00 GiB\)"
    ):
        JOBS[job](model)


@pytest.mark.parametrize(
    "error",
    [FULL, RuntimeError("MPS backend out of memory (MPS allocated: 17.5 GB)"), MemoryError()],
    ids=["cuda", "mps", "python"],
)
def test_the_server_and_the_command_line_give_advice(error, rikugan, monkeypatch):
    said = problem(error)
    assert (status_of(error), said.code) == (413, "MemoryBudgetError")
    assert "Use fewer tokens" in said.detail
    assert "dtype=" not in said.detail

    def fail(*_, **__):
        raise error

    monkeypatch.setattr("rikugan.cli.app", fail)
    code, _, err = rikugan("check", "gpt2")
    assert code == 1
    assert err.startswith("Error: The work ran out of memory")


def test_halving_keeps_the_order_remembers_the_size_and_frees_what_failed():
    tried, held = [], []

    def work(batch):
        assert not any(each() is not None for each in held)
        tried.append(len(batch))
        held.append(weakref.ref(scratch := torch.zeros(1)))
        return list(batch) if len(batch) <= 2 else scratch.new_empty(10**15)

    gc.disable()
    try:
        assert [*chain(*memory.halving(work, memory.slices(range(16), 8)))] == [*range(16)]
    finally:
        gc.enable()
    assert tried == [8, 4, *[2] * 8]
    with pytest.raises(RuntimeError, match="negative"):
        list(memory.halving(lambda _: torch.zeros(-1), [[1, 2]]))


def test_a_pass_is_sized_by_its_tightest_device(model, monkeypatch):
    binding, free = model.binding, {torch.device("cpu", 0): 10**9, torch.device("cpu", 1): 10**6}
    monkeypatch.setattr(Binding, "layer_device", lambda _, layer: [*free][layer > 0])
    monkeypatch.setattr(memory, "free_memory", free.get)
    plain, graph, logits = (planning.tokens_per_pass(binding, 8, **x) for x in ({}, {"graph": True}, {"logits": 1}))
    assert 1 < graph < plain < planning.usual_tokens(binding)
    assert 1 < logits < plain
    free[torch.device("cpu", 1)] *= 2
    assert planning.tokens_per_pass(binding, 8) // 2 == plain


def test_the_estimate_of_a_graph_is_near_what_autograd_keeps(model):
    weights, kept = {x.untyped_storage().data_ptr() for x in model.model.parameters()}, {}

    def note(x):
        kept[x.untyped_storage().data_ptr()] = x.untyped_storage().nbytes()
        return x

    embedded = torch.randn(4, 32, 32, device=tiny.DEVICE, requires_grad=True)
    with torch.autograd.graph.saved_tensors_hooks(note, lambda x: x):
        output = model.model.model(inputs_embeds=embedded)
    real = sum(size for address, size in kept.items() if address not in weights)
    (estimate,) = planning.bytes_per_token(model.binding, 32, graph=True).values()
    assert output.last_hidden_state.requires_grad
    assert real <= 4 * 32 * estimate <= 3 * real
