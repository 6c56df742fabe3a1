"""A call as data: it goes to JSON and back, prints as the Python that it runs, and reaches only public names."""

from __future__ import annotations

import json

import pytest
import torch
from support import tiny

import rikugan as rk
from rikugan.api.evaluation import evaluate
from rikugan.core.call import PROBER, Call, Reference, attribute, call, item, unpacked
from rikugan.methods.arguments import as_argument

HOSTILE = "a\n'''\"\"\" {__import__('os')} \\ \ud800"
REC = Reference("recording", "abc", "rec1")


@pytest.fixture(scope="module")
def p():
    return rk.Prober(tiny.llama(), tiny.tokenizer())


def through_json(made):
    return Call.from_json(json.loads(json.dumps(made.to_json(), allow_nan=False)))


def test_a_call_survives_json_with_every_kind_of_argument():
    plan = Reference("plan", "1", "plan", made_by=call("rk.PrunePlan", [1]))
    values = [None, True, 1, -0.5, float("-inf"), HOSTILE, slice(1, None), (1,), {3: "x", "path": {"tuple": []}}]
    made = call(
        "p.run", values, PROBER, image=Reference("image", "f0", "cat.png"), edits=[unpacked(attribute(plan, "edits"))]
    )
    assert through_json(made) == made
    assert [each.kind for each in made.references()] == ["image", "plan"]
    assert eval(repr(call("p", values)), {"p": lambda x: x}) == values
    assert repr(made).endswith("p, image='cat.png', edits=[*rk.PrunePlan([1]).edits])")


def test_evaluating_a_call_and_running_its_python_give_the_same(p):
    vector = torch.randn(3, p.shape.d_model)
    edits = [rk.Edit.skip(1, [1]), rk.Edit.scale("blocks.0.attn.hook_z", 0.1, slice(1, None), heads=1)]
    parent = p.run([1, 2, 3], edits)
    added = as_argument(rk.Edit.add("blocks.0.hook_resid_post", vector))
    made = call("p.rerun", REC, edits=[unpacked(item(attribute(REC, "edits"), slice(None, 1))), added])
    _, named = dict.fromkeys((each.id, each.name) for each in made.references())
    assert len(repr(made)) < 200
    supplied = {"abc": parent, named[0]: vector}
    evaluated = evaluate(through_json(made), p, lambda reference: supplied[reference.id])
    printed = eval(repr(made), {"p": p, "rk": rk, "rec1": parent, named[1]: vector})
    assert evaluated.edits == printed.edits
    assert len(printed.edits) == 2
    assert torch.equal(evaluated.logits(-1), printed.logits(-1))
    with pytest.raises(rk.ArgumentError, match="needs the recording rec1"):
        evaluate(made, p)


@pytest.mark.parametrize(
    "value",
    [
        rk.Prompt("a b", spans={"x": (0, 1)}),
        rk.Pair("a", rk.Prompt("b"), " c"),
        rk.LogitDiff([" a", " b"], " c"),
        rk.KL(),
        rk.ClassScore(3, probability=True),
        rk.Edit.zero("blocks.0.attn.hook_pattern", "last", keys=[0]),
        rk.Edit("blocks.0.hook_mlp_out", "mix", params={"a": 1}, tensors={"matrix": [[0.1]]}),
    ],
)
def test_the_librarys_objects_are_written_as_the_calls_that_make_them(p, value):
    made = through_json(as_argument(value))
    assert evaluate(made, p) == eval(repr(made), {"rk": rk}) == value


@pytest.mark.parametrize(
    "path",
    [
        *("p.__class__", "p._encode", "os.getcwd", "p.run\nimport os", "rk.core", "rk.import_module", "rk.load"),
        *("p.model.float", "p.model", "p.processor.save_pretrained", "p.binding.latest", "p.shape.name.format"),
        *("p.serve", "rk.register_operation", "rk.Edit.mro", "p.prune.export", "p.index", "rk.Recording.save"),
    ],
)
def test_a_call_from_outside_reaches_nothing_but_public_names(p, path):
    with pytest.raises(rk.ArgumentError, match=r"public names|starts from p or rk|may not write|library's functions"):
        evaluate(Call.from_json({"path": path, "args": [], "kwargs": {}, "on": None}), p)


@pytest.mark.parametrize(
    "data",
    [
        None,
        {"path": "p.run"},
        {"path": 3, "args": [], "kwargs": {}, "on": None},
        {"path": "p.run", "args": [], "kwargs": {"x=1);(y": 1}, "on": None},
        {"path": "run", "args": [], "kwargs": {}, "on": "text"},
        {
            "path": "p.run",
            "args": [{"reference": "value", "id": "", "name": "exit()", "made_by": None}],
            "kwargs": {},
            "on": None,
        },
    ],
)
def test_what_is_not_a_call_is_refused(data):
    with pytest.raises(rk.ArgumentError):
        Call.from_json(data)
