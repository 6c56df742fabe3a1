"""A why's graph as the JSON that circuit-tracer's viewer and Neuronpedia open, in version 1 of their schema."""

from __future__ import annotations

import json
import re
from collections.abc import Mapping, Sequence
from itertools import accumulate
from pathlib import Path
from typing import Any

from rikugan.core.errors import ArgumentError, FileError
from rikugan.core.files import PathLike, make_folder, replacing, starting_with
from rikugan.core.limits import parse_json
from rikugan.views.why_schema import WhyDiagram, WhyNode, WhyQuestion

LISTING = "graph-metadata.json"
_GRAPH_FILE = starting_with("graph of circuit-tracer", b'"metadata"', 64)
_LONGEST_SLUG = 60


def graph_json(
    diagram: WhyDiagram,
    question: WhyQuestion,
    tokens: Sequence[str],
    metadata: Mapping[str, Any],
    slug: str | None = None,
    scan: str | None = None,
) -> dict[str, Any]:
    """`metadata` is that of the why or its graph, and may be empty."""
    if scan is not None and not (isinstance(scan, str) and scan):
        raise ArgumentError(f"scan= names the transcoders or the model, and this is {scan!r:.80}.")
    prompt = "".join(tokens)
    words = re.sub(r"[^a-z0-9]+", "-", prompt.lower())[-_LONGEST_SLUG:].strip("-")
    nodes = dict(zip((node.id for node in diagram.nodes), _nodes(diagram.nodes, question, metadata), strict=True))
    ids = {name: node["node_id"] for name, node in nodes.items()}
    groups = [[group.name, *(ids[name] for name in group.nodes)] for group in diagram.groups]
    pinned = [*(ids[node.id] for node in diagram.nodes if node.culprit), *(x for _, *own in groups for x in own)]
    return {
        "metadata": {
            "slug": slug or words or "why",
            "scan": scan or metadata.get("scan") or metadata.get("model") or "unknown",
            "transcoder_list": [],
            "prompt_tokens": list(tokens),
            "prompt": prompt,
            "node_threshold": 1.0,
            "schema_version": 1,
            "info": {
                "description": f"Links into the output are in {question.units}.",
                "generator": {"name": "Rikugan"},
            },
        },
        "qParams": {
            "pinnedIds": list(dict.fromkeys([*pinned, ids[diagram.nodes[-1].id]])),
            "supernodes": groups,
            "linkType": "both",
            "clickedId": "",
            "sg_pos": "",
        },
        "nodes": list(nodes.values()),
        "links": [{"source": ids[x.source], "target": ids[x.target], "weight": x.weight} for x in diagram.edges],
    }


def write_graph(path: PathLike, graph: dict[str, Any]) -> Path:
    """A path that doesn't end in .json is a folder of graphs, whose list the viewer needs."""
    path = Path(path).expanduser()
    if path.suffix == ".json":
        with replacing(path, _GRAPH_FILE) as draft:
            draft.write_text(json.dumps(graph), "utf-8")
        return path
    listing, own = make_folder(path) / LISTING, graph["metadata"]
    try:
        listed = parse_json(listing.read_bytes())["graphs"] if listing.exists() else []
        others = [each for each in listed if each["slug"] != own["slug"]]
    except (OSError, ValueError, LookupError, TypeError) as error:
        raise FileError(f"{listing} is not circuit-tracer's list of graphs. Choose another folder.") from error
    written = write_graph(path / f"{own['slug']}.json", graph)
    with replacing(listing) as draft:
        draft.write_text(json.dumps({"graphs": [*others, own]}), "utf-8")
    return written


def _nodes(nodes: Sequence[WhyNode], question: WhyQuestion, metadata: Mapping[str, Any]) -> list[dict[str, Any]]:
    """A node's influence, by which the viewers prune, is the share of the scores that it and all stronger have."""
    ranked = sorted(nodes[:-1], key=lambda node: -abs(node.score))
    sums = list(accumulate(abs(node.score) for node in ranked))
    influence = {node.id: so_far / sums[-1] if sums[-1] else 0.0 for node, so_far in zip(ranked, sums, strict=True)}
    top = max(len(metadata.get("dictionaries", ())), *((node.part.layer or 0) + 1 for node in nodes))
    found = []
    for number, node in enumerate(nodes):
        own = _address(node, question, top, number)
        caption = node.reading and node.reading.caption
        label = own.pop("clerp", None) or (f"{caption} ({node.id})" if caption else node.id)
        found.append(
            {"ctx_idx": node.part.position, "token_prob": 0.0, "is_target_logit": False, "run_idx": 0}
            | {"reverse_ctx_idx": 0, "jsNodeId": own["node_id"], "clerp": label}
            | {"influence": influence.get(node.id), "activation": node.activation}
            | own
        )
    return found


def _address(node: WhyNode, question: WhyQuestion, top: int, number: int) -> dict[str, Any]:
    """The viewers look a feature up by its layer and index. Any other part gets a negative number, which finds none."""
    kind, at, layer, index = node.part.kind, node.part.position, node.part.layer or 0, node.part.index or 0
    if kind == "token":
        return {"node_id": f"E_token_{at}", "feature": at, "layer": "E", "feature_type": "embedding"}
    if kind == "answer":
        token, said = (question.target_ids or [0])[-1], question.target if question.part is None else question.part.name
        prob = question.prob if question.part is None else 1.0
        own = {"token_prob": prob, "is_target_logit": True, "clerp": f'Output "{said}" (p={prob:.3f})'}
        return own | {
            "node_id": f"{top + 1}_{token}_{at}",
            "feature": token,
            "layer": str(top + 1),
            "feature_type": "logit",
        }
    if kind == "feature" and node.part.site is None:
        paired = (layer + index) * (layer + index + 1) // 2 + index
        own = {"node_id": f"{layer}_{index}_{at}", "jsNodeId": f"{layer}_{index}-0", "feature": paired}
        return own | {"layer": str(layer), "feature_type": "cross layer transcoder"}
    own = {"node_id": f"{layer}_{kind}{number}_{at}", "feature": -1 - number, "layer": str(layer)}
    return own | {"feature_type": "mlp reconstruction error" if kind == "error" else kind}
