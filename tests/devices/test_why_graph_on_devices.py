"""A why's graph is the same wherever the model is, and its work stays there."""

import pytest
from support import families, tiny

import rikugan as rk

pytestmark = pytest.mark.filterwarnings("ignore::rikugan.RikuganWarning")


def test_a_graph_and_the_why_of_its_last_part_are_the_cpus(place):
    def graphs(model):
        why = rk.Prober(model, families.tokenizer()).why(tiny.IDS, prove=False)
        graph = why.graph(8)
        return graph, why.of(graph.nodes[-2].part, prove=False).graph(4)

    moved, reference = (families.build("gpt_oss")[0] for _ in range(2))
    for found, expected in zip(graphs(place(moved)), graphs(reference.cpu()), strict=True):
        assert found.labels == expected.labels
        tiny.close(found["effect"], expected["effect"], 1e-3)
        causes = ([x.story and x.story.query_causes[0].part for x in graph.nodes] for graph in (found, expected))
        assert next(causes) == next(causes)


def test_a_larger_graph_waits_for_the_device_no_more_often(device, counting):
    why = rk.Prober(tiny.llama().to(device), tiny.tokenizer()).why(tiny.IDS, prove=False)
    waits = []
    for nodes in (6, 30):
        with counting(cpu=True) as n:
            why.graph(nodes)
        waits.append(n.syncs)
        assert n.cpu_flops < n.device_flops / 100
    assert waits[1] <= waits[0] + 2
