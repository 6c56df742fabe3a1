"""A why's graph, against the local linear model that plain hooks make."""

import threading
from dataclasses import replace
from functools import cache

import pytest
import torch
from support import encoders, families, image_encoders, tiny
from support.frozen import Frozen

import rikugan as rk
from rikugan.api.evaluation import evaluate
from rikugan.engine import planning
from rikugan.methods.why.graph.choosing import chosen_parts
from rikugan.views.why_schema import ScoredPart

pytestmark = pytest.mark.filterwarnings("ignore::rikugan.RikuganWarning")
IDS, TARGET, RIVAL = tiny.IDS, 7, 9
WORDS = slice(1, None)
IOI = "When Mary and John went to the store, John gave a drink to"


@cache
def made(name):
    """The Prober, its why, its graph, and the same model frozen by hooks."""
    model = families.build(name, "eager")[0] if name == "qwen3" else getattr(tiny, name)(attention="eager")
    p = rk.Prober(model, tiny.tokenizer())
    why = p.why(IDS, TARGET, RIVAL, prove=False)
    return p, why, why.graph(12), Frozen(model, IDS)


def parts_of(graph, *kinds):
    return [node.part for node in graph.nodes if node.part.kind in (kinds or ("head", "neuron", "expert"))]


def assert_adds_up(graph, tolerance=2e-4):
    inflow = torch.zeros(len(graph.nodes)).index_add(0, graph["target"], graph["weight"])
    total, own = inflow + graph["outside"] + graph["sink"] + graph["bias"], graph["activation"].isfinite()
    assert own.sum() == len(parts_of(graph)) + 1
    tiny.close(total[own], graph["activation"][own], tolerance)


@pytest.mark.parametrize("name", ["gpt2", "llama"])
def test_an_edge_is_what_its_source_adds_with_all_else_frozen(name):
    _, _, graph, frozen = made(name)
    heads, weights = parts_of(graph, "head"), {(edge.source, edge.target): edge.weight for edge in graph.edges}
    directions = {head: frozen.direction(head, TARGET, RIVAL) for head in heads}

    def activations(seen):
        found = {part.name: frozen.neuron(seen, part) for part in parts_of(graph, "neuron")}
        found |= {head.name: frozen.head(seen, head) @ directions[head] for head in heads}
        return found | {graph.nodes[-1].id: seen["logits"][-1, TARGET] - seen["logits"][-1, RIVAL]}

    whole = {name: float(x) for name, x in activations(frozen.recorded).items()}
    assert {node.part.kind for node in graph.nodes} == {"token", "head", "neuron", "answer"}
    assert {x.id: x.activation for x in graph.nodes if x.id in whole} == pytest.approx(whole, abs=2e-4)
    for node in graph.nodes[:-1]:
        for target, left in activations(frozen.run(heads, node.part)).items():
            assert weights.get((node.id, target), 0) == pytest.approx(float(whole[target] - left), abs=2e-4)


@pytest.mark.parametrize("name", ["gpt2", "llama"])
def test_scores_flow_through_the_edges_of_a_graph_that_holds_everything(name):
    """So no path counts twice, and none is lost."""
    why = made(name)[0].why(IDS[:2], TARGET, RIVAL, prove=False)
    graph = why.graph(500)
    passed_on = torch.zeros(len(graph.nodes)).index_add(0, graph["source"], graph["effect"])
    tiny.close(passed_on[:-1], graph["score"][:-1], 1e-3)
    assert graph.unexplained < 1e-4
    assert graph["score"][:-1].tolist() == pytest.approx([why.score_of(x.part) for x in graph.nodes[:-1]], abs=1e-4)


def test_the_unexplained_share_sets_the_rest_of_each_mlp_at_each_token_against_the_edges():
    _, why, graph, frozen = made("llama")
    heads, answer = parts_of(graph, "head"), graph.nodes[-1]

    def added(kind, position, layer=None):
        source = rk.WhyPart(kind=kind, position=position, layer=layer)
        change = frozen.recorded["logits"][-1] - frozen.run(heads, source)["logits"][-1]
        return float(change[TARGET] - change[RIVAL])

    rest = {(None, at): added("token", at) for at in range(1, len(IDS))}
    rest |= {(layer, at): added("neuron", at, layer) for layer in range(3) for at in range(1, len(IDS))}
    parts, edges = {x.id: x.part for x in graph.nodes}, [x for x in graph.edges if x.target == answer.id]
    for edge in (edge for edge in edges if parts[edge.source].kind != "head"):
        rest[parts[edge.source].layer, parts[edge.source].position] -= edge.weight
    missing = sum(map(abs, rest.values()))
    assert answer.unexplained == pytest.approx(missing / (missing + sum(abs(x.weight) for x in edges)), abs=1e-3)
    assert float(graph["outside"][-1]) == pytest.approx(sum(rest.values()), abs=1e-3)
    assert why.graph(3).unexplained > graph.unexplained > why.graph(100).unexplained > 0


@pytest.mark.parametrize("name", ["gpt2", "qwen3"])
def test_a_story_gives_the_pattern_and_what_moves_its_log_odds(name):
    _, _, graph, frozen = made(name)
    told = [node for node in graph.nodes if node.story and node.part.layer and node.part.position > 1]
    assert told
    for node in told[-2:]:
        head, story = node.part, node.story
        row = frozen.recorded["patterns"][head.layer][head.index, head.position]
        assert [x.weight for x in story.read] == pytest.approx([float(row[x.position]) for x in story.read], abs=1e-5)
        for side, causes in (("q", story.query_causes), ("k", story.key_causes)):
            assert len(causes) == 6
            for cause in causes[:3]:
                source = cause.part if cause.part.kind == "token" else cause.part.model_copy(update={"position": WORDS})
                ends = [frozen.run("all", source, factor, (head.layer, side)) for factor in (0.98, 1.02)]
                rows = (x["patterns"][head.layer][head.index, head.position] for x in ends)
                low, high = ((x[story.read[0].position] / x[WORDS].sum()).logit() for x in rows)
                assert cause.score == pytest.approx(float(high - low) / 0.04, rel=0.01, abs=2e-3)
        assert {cause.part.position for cause in story.query_causes} == {head.position}


def test_a_heads_score_is_shared_among_the_tokens_that_it_read_under_edits():
    edits = [rk.Edit.scale(f"blocks.{layer}.attn.hook_z", 1.5) for layer in range(3)]
    edits += [rk.Edit.zero(f"blocks.{layer}.attn.hook_pattern", keys=[0, 2]) for layer in range(3)]
    graph = made("llama")[0].why(IDS[:6], prove=False, edits=edits).graph(12)
    assert_adds_up(graph)
    assert parts_of(graph, "head")
    for node in (node for node in graph.nodes if node.part.kind == "head"):
        assert sum(x.score for x in node.story.read) == pytest.approx(node.score, abs=1e-4)
        assert 2 not in [x.position for x in node.story.read]


QUICK = ["mixtral", "gemma2", "vit"]


@pytest.mark.parametrize(
    "name",
    [*QUICK, *(pytest.param(x, marks=pytest.mark.slow) for x in (*families.ALL, *families.MIXED) if x not in QUICK)],
)
def test_each_nodes_inputs_sum_to_its_activation(name):
    p, image = rk.Prober(*families.build(name)), rk.sample_image()
    x = image if name == "vit" else rk.Prompt("a b", image) if name in families.VISION else IDS
    why = p.why(x, prove=False)
    graph = why.graph(10)
    assert_adds_up(graph, 1e-3)
    assert graph["score"][:-1].tolist() == pytest.approx([why.score_of(x.part) for x in graph.nodes[:-1]], abs=1e-3)
    assert parts_of(graph, "expert") or name not in ("mixtral", "gpt_oss")
    assert all(node.story for node in graph.nodes if node.part.kind == "head") or name == "deepseek_v4"


def test_it_adds_up_for_several_tokens_in_pieces_and_in_bfloat16(monkeypatch):
    p = made("llama")[0]
    why = p.why(IDS, [7, 9], prove=False)
    whole = why.graph(8)
    assert_adds_up(whole)
    assert whole.nodes[-1].id == f"answer@{len(IDS)}"
    assert_adds_up(rk.Prober(tiny.llama().bfloat16(), tiny.tokenizer()).why(IDS, prove=False).graph(8), 0.06)
    monkeypatch.setattr(planning, "TOKENS_ON_A_CPU", 40)
    tiny.close(why.graph(8)["effect"], whole["effect"])


def test_the_nodes_are_connected_and_leave_out_position_0():
    _, _, graph, _ = made("gpt2")
    diagram = graph.diagram
    drawn = diagram.edges[: diagram.drawn]
    assert len(parts_of(graph)) == 12
    assert diagram.drawn < len(diagram.edges)
    assert {edge.source for edge in drawn} == {node.id for node in graph.nodes[:-1]}
    assert {edge.target for edge in drawn} == {node.id for node in graph.nodes if node.part.kind != "token"}
    assert (graph["source"] < graph["target"]).all()
    assert all(node.part.position for node in graph.nodes)
    assert any(node.score < 0 for node in graph.nodes if node.part.kind != "token")
    assert [node.id for node in made("gpt2")[0].why(IDS[:1], prove=False).graph().nodes] == ["answer@0"]


def test_a_graph_grows_to_hold_the_culprits_and_still_has_heads():
    why = made("llama")[0].why(IDS)
    graph = why.graph(4)
    assert len(why.culprits) > 4
    assert {node.part for node in graph.nodes if node.culprit} == set(why.culprits)
    assert len(parts_of(graph)) == len(why.culprits) + 1 == len(parts_of(graph, "neuron")) + 1
    assert "more_nodes" in [notice.code for notice in graph.description.notices]


def texts_of(figure):
    return [text.get_text() for text in figure.axes[0].texts]


def test_a_group_is_drawn_as_one_node_with_summed_edges():
    graph = made("llama")[2]
    everything = graph.group("all $of$ it", graph.nodes[:-1])
    assert graph.diagram.groups == []
    legend = everything.plot().axes[0].get_legend()
    total = sum(edge.effect for edge in graph.edges if edge.target == graph.nodes[-1].id)
    assert legend.get_texts()[0].get_text() == f"{abs(total):+.2g}"
    assert "1 of 1 edges" in legend.get_title().get_text()
    heads = parts_of(graph, "head")
    moved = everything.group("heads", heads)
    assert [len(group.nodes) for group in moved.diagram.groups] == [len(graph.nodes) - 1 - len(heads), len(heads)]
    assert {"all $of$ it", "heads"} < set(texts_of(moved.plot()))
    assert [group.name for group in moved.group("heads", []).diagram.groups] == ["all $of$ it"]


def test_a_graph_is_saved_tabulated_and_made_again_by_its_call(tmp_path):
    p, why, graph, _ = made("llama")
    graph = graph.group("heads", parts_of(graph, "head"))
    graph.save(tmp_path)
    loaded = rk.WhyGraph.load(tmp_path)
    assert (loaded.diagram, str(loaded)) == (graph.diagram, str(graph))
    assert evaluate(loaded.call, p).diagram == graph.diagram
    assert rk.WhyGraph.from_report(why.report(graph.diagram)).diagram == graph.diagram
    assert texts_of(rk.ProbeResult.load(tmp_path).plot()) == texts_of(graph.plot())
    best = max(graph.edges, key=lambda edge: abs(edge.effect))
    assert graph.top(1)[0]["edge"] == f"{best.source}->{best.target}"
    assert list(graph.to_pandas("score")["node"]) == [node.id for node in graph.nodes]
    assert all(node.id in str(graph) for node in graph.nodes)


def test_bad_requests_name_their_cause():
    _, why, graph, _ = made("llama")
    stop = threading.Event()
    stop.set()
    for error, words, request in [
        (rk.ArgumentError, "nodes is 0", lambda: why.graph(0)),
        (rk.ArgumentError, "whole number", lambda: why.graph(2.5)),
        (rk.ArgumentError, "no node 'neuron 9.9@1'", lambda: graph.group("a", ["neuron 9.9@1"])),
        (rk.ArgumentError, "answer can't", lambda: graph.group("a", graph.nodes)),
        (rk.ArgumentError, "needs a name", lambda: graph.group(" ", graph.nodes[:1])),
        (rk.ArgumentError, "selection=", lambda: graph.plot(selection="grown")),
        (rk.CancelledError, "cancelled", lambda: why.graph(cancel=stop)),
        (rk.DetachedError, "its graph needs its model", lambda: replace(why, _subject=None).graph()),
        (rk.ArgumentError, "such as 'neuron 9.120@3'", lambda: why.of("the neuron")),
        (rk.ArgumentError, "Only a head", lambda: why.of("token@2")),
        (rk.ArgumentError, "no neuron 48", lambda: why.of("neuron 1.48@2")),
        (rk.ArgumentError, "no layer 3", lambda: why.of("head 3.0@2")),
        (rk.ArgumentError, "no position 9", lambda: why.of("head 1.0@9")),
        (rk.ArgumentError, "Position 0", lambda: why.of("head 1.0@0")),
        (rk.SiteError, "hook_router", lambda: why.of("expert 1.0@2")),
    ]:
        with pytest.raises(error, match=words):
            request()


@pytest.mark.parametrize("kind", ["neuron", "head"])
def test_the_why_of_a_part_explains_its_activation(kind):
    p, why, graph, frozen = made("llama")
    part = parts_of(graph, kind)[-1]
    read, inner = getattr(frozen, kind), why.of(part.name, prove=False)
    own = read(frozen.recorded, part)
    assert (inner.question.part, inner.question.value) == (part, pytest.approx(float(own.norm()), rel=1e-4))
    tiny.close(inner["token"].sum() + inner["sink"] + inner["bias"], own.norm())
    assert not inner["neuron"][part.layer :].any()
    assert evaluate(inner.call, p).question == inner.question
    inner_graph = inner.graph(8)
    assert_adds_up(inner_graph)
    sources = {node.id: node.part for node in inner_graph.nodes}
    for edge in (edge for edge in inner_graph.edges if edge.target == inner_graph.nodes[-1].id):
        seen = frozen.run(parts_of(inner_graph, "head"), sources[edge.source])
        assert edge.weight == pytest.approx(float(((own - read(seen, part)) * own / own.norm()).sum()), abs=2e-4)


def test_the_culprits_of_a_part_turn_it_off():
    p, why, graph, _ = made("llama")
    part = parts_of(graph, "neuron")[-1]
    inner = why.of(part)
    before, after = (p.run(IDS, edits=x)[f"blocks.{part.layer}.mlp.hook_post"] for x in ([], inner.edits))
    assert inner.culprits
    assert after[part.position, part.index] / before[part.position, part.index] <= 0.1
    assert f"{part.layer}.{part.index}" in inner.report().sentences[0]
    assert "probability" not in str(inner)


def test_the_why_of_an_expert_follows_its_routing_weight():
    p = rk.Prober(*families.build("mixtral"))
    why, site = p.why(IDS, prove=False), "blocks.2.mlp.hook_router"
    weights = p.run(IDS)[site][-1]
    inner = why.of(f"expert 2.{int(weights.argmax())}@8")
    first, second = weights.topk(2).values
    assert inner.question.value == pytest.approx(float(second * (first / second).log()), rel=1e-3)
    assert_adds_up(inner.graph(6))
    assert p.run(IDS, edits=inner.edits)[site][-1, weights.argmax()] <= first / 10
    assert not why.of(f"expert 0.{int(p.run(IDS)['blocks.0.mlp.hook_router'][-1].argmax())}@8").culprits
    with pytest.raises(rk.ArgumentError, match="wasn't chosen"):
        why.of(f"expert 2.{int(weights.argmin())}@8")


@pytest.mark.slow
def test_on_gpt2_a_name_mover_is_steered_by_the_s_inhibition_heads(gpt2):
    nodes = {node.id: node for node in gpt2.why(IOI, " Mary", " John", prove=False, bos=True).graph().nodes}
    story = nodes["head 9.9@14"].story
    assert story.read[0].position == 2
    raising = {cause.part.name for cause in story.query_causes if cause.score > 0}
    assert raising >= {f"head {name}@14" for name in ("7.3", "7.9", "8.6", "8.10")}
    assert nodes["head 9.6@14"].score > 0 > nodes["head 10.7@14"].score


@pytest.mark.parametrize("name", ["bert", "siglip, classes", "dinov2, classes"])
def test_an_encoders_first_word_or_patch_is_a_cause_like_any_other(name):
    if name == "bert":
        p, x = rk.Prober(*encoders.build("bert", "classify-text")), [7, 8]
    else:
        p, x = rk.Prober(*image_encoders.build(name)), rk.sample_image()
    graph = p.why(x, prove=False).graph(6)
    assert_adds_up(graph)
    assert graph["sink"].nan_to_num().any() == (name == "dinov2, classes")
    assert name != "bert" or [part.position for part in parts_of(graph, "token")] == [0, 1]


@pytest.mark.parametrize(("first", "chosen"), [(0, 0), (1, 1)])
def test_a_head_that_carries_a_sources_first_word_counts(first, chosen):
    heads = [rk.WhyPart(kind="head", layer=1, index=n, position=2) for n in range(2)]
    by_key = dict(zip(heads, torch.tensor([[5.0, 0, 0], [0, 1, 0]]), strict=True))
    candidates = [ScoredPart(part=head, score=float(scores.sum())) for head, scores in by_key.items()]
    assert chosen_parts([], candidates, by_key, torch.ones(3), 1, [2], first) == [heads[chosen]]
