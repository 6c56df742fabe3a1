import json
import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file
from support import tiny
from support.hub import running
from support.traced import CASES, DATA, SAMPLE, case, prober

import rikugan as rk
from rikugan.methods.sae.sets.stored import WeightFile

pytestmark = pytest.mark.filterwarnings("ignore:(These transcoders fit|This dictionary fits) poorly")


def codes_of(p, found, ids):
    """[layer, pos, feature], without position 0, as circuit-tracer has them."""
    rec = p.run(ids)
    codes = torch.stack([found.encode(layer, rec[each.site]) for layer, each in enumerate(found.coders)])
    codes[:, 0] = 0
    return codes


def agrees(p, found, expected):
    codes = codes_of(p, found, expected["ids"].tolist())
    assert codes.nonzero().tolist() == expected["features"].tolist()
    tiny.close(codes[codes != 0], expected["activations"])


def copied(tmp_path, name, config=lambda text: text, file=None, tensors=None):
    folder = shutil.copytree(DATA / name, tmp_path / "set")
    (folder / "config.yaml").write_text(config((folder / "config.yaml").read_text()))
    if file is not None:
        save_file(tensors({key: x.clone() for key, x in load_file(folder / file).items()}), folder / file)
    return folder


@pytest.mark.parametrize("name", CASES)
def test_its_files_give_its_activations_and_its_ablation(name):
    p, found, expected = case(name)
    agrees(p, found, expected)
    assert found.cross_layer == ("cross-layer" in name)
    layer, position, feature = expected["features"][0].tolist()
    ids = expected["ids"].tolist()
    without = p.run(ids, edits=found.edit(layer, ablate=[feature], positions=[position])).logits(-1)
    tiny.close(without, expected["logits_without_first"][-1])
    assert (without - p.run(ids).logits(-1)).abs().max() > 1e-3


def test_the_fixtures_hold_every_kind_and_a_topk_with_negative_codes():
    assert {case(name)[1].kind for name in CASES} == {"relu", "jumprelu", "rawtopk"}
    assert case("gpt2/topk")[2]["activations"].min() < 0


def test_a_cross_layer_edit_holds_through_a_generation():
    p, found, _ = case("llama/cross-layer")
    edits = found.edit(0, ablate=range(5), steer={7: 3.0})
    rec = p.generate([1, 17, 3], 4, edits=edits, stop_at_eos=False)
    whole = p.run(rec.token_ids[: rec.n_positions], edits=edits)
    tiny.close(rec["blocks.2.hook_mlp_out"], whole["blocks.2.hook_mlp_out"])


@pytest.mark.parametrize("name", ["gemma2/jumprelu", "gpt2/topk"])
def test_one_layer_is_a_transcoder_like_any_other(name, tmp_path):
    p, found, expected = case(name)
    alone = p.sae.load(DATA / name, site="blocks.1.mlp.hook_in", corpus=SAMPLE)
    found.layer(1).save(tmp_path / "a.sae")
    assert p.sae.load(tmp_path / "a.sae", corpus=SAMPLE).digest == alone.digest
    ids = expected["ids"].tolist()
    tiny.close(alone.run(ids)["codes"][1:], codes_of(p, found, ids)[1, 1:])
    assert alone.quality.explained_variance == pytest.approx(found.layer_quality[1].explained_variance, rel=1e-4)
    assert alone.quality.l0 == found.layer_quality[1].l0


def test_one_layer_of_a_cross_layer_set_and_an_index_of_a_set_are_refused():
    p, found, _ = case("llama/cross-layer")
    with pytest.raises(rk.ArgumentError, match="write to every later layer"):
        found.layer(0)
    with pytest.raises(rk.ArgumentError, match="write to every later layer"):
        p.sae.load(DATA / "llama/cross-layer", site="blocks.0.hook_resid_mid")
    with pytest.raises(rk.ArgumentError, match="one layer of a per-layer"):
        p.index(found, SAMPLE)


def test_no_decoder_is_read_whole_and_encoders_stay_only_if_there_is_room(monkeypatch):
    read, asked = WeightFile.read, []

    def noting(self, name, axis=0, chosen=None):
        asked.append((name[:5], chosen is None))
        return read(self, name, axis, chosen)

    monkeypatch.setattr(WeightFile, "read", noting)
    p, x = prober("llama"), torch.ones(2, 16)
    for room, reads in ((100, 0), (1, 1)):
        monkeypatch.setattr("rikugan.methods.sae.sets.stored.fitting", lambda *_, room=room: room)
        found = p.sae.load(DATA / "llama/cross-layer", corpus=SAMPLE)
        assert ("W_dec", False) in asked
        assert ("W_dec", True) not in asked
        asked.clear()
        found.encode(0, x.to(tiny.DEVICE))
        assert asked.count(("W_enc", True)) == reads


def test_a_file_that_changed_or_went_since_loading_is_named(tmp_path):
    found = prober("llama").sae.load(folder := copied(tmp_path, "llama/relu"), corpus=SAMPLE)
    shutil.copy(DATA / "llama/skip/layer_0.safetensors", folder)
    (folder / "layer_1.safetensors").unlink()
    for layer, message in enumerate(["has changed since", "is gone"]):
        with pytest.raises(rk.FileError, match=message):
            found.edit(layer, ablate=[0])


def test_a_poor_fit_is_warned_of():
    with pytest.warns(rk.RikuganWarning, match="another input than mlp.hook_in"):
        prober("llama").sae.load(DATA / "llama/relu", corpus=SAMPLE)


@pytest.mark.parametrize(
    ("config", "message"),
    [
        (lambda text: text + "{", "not valid YAML"),
        (lambda text: "- a list", "holds no settings"),
        (lambda text: text.replace("transcoder_set", "crosscoder"), "model_kind is not as"),
        (lambda text: text.replace("feature_input_hook", "input"), "feature_input_hook is not as"),
        (lambda text: text + "feature_input_hook: hook_resid_mid", "gives feature_input_hook twice"),
        (lambda text: text + "activation: topk", "both `activation: topk` and k"),
        (lambda text: text + "activation: topk\nk: 11", "has 10 features"),
        (lambda text: text + "activation: jump_relu", "has no thresholds"),
        (lambda text: text + "transcoders: [a, b]", "lists 2 files"),
        (lambda text: text.replace("mlp.hook_in", "mlp.hook_post"), r"needs \[10, 24\]"),
        (lambda text: text + "scan: !!python/object/apply:os.getcwd []", "not valid YAML"),
    ],
)
def test_a_bad_config_is_refused_by_name(tmp_path, config, message):
    with pytest.raises(rk.FileError, match=message):
        prober("llama").sae.load(copied(tmp_path, "llama/relu", config), corpus=SAMPLE)


@pytest.mark.parametrize(
    ("tensors", "message"),
    [
        (lambda found: found | {"log_thresholds": torch.zeros(10)}, "has the tensor log_thresholds"),
        (lambda found: {name: x for name, x in found.items() if name != "b_dec"}, "has no tensor b_dec"),
        (lambda found: found | {"W_enc": found["W_enc"].T.contiguous()}, r"has shape \[16, 10\]"),
        (lambda found: found | {"W_enc": found["W_enc"] * torch.nan}, "NaN"),
    ],
)
def test_bad_tensors_are_refused_by_name(tmp_path, tensors, message):
    with pytest.raises(rk.FileError, match=message):
        prober("llama").sae.load(copied(tmp_path, "llama/relu", file="layer_1.safetensors", tensors=tensors))


def test_missing_spare_and_cut_files_are_refused(tmp_path):
    folder, load = copied(tmp_path, "llama/relu"), prober("llama").sae.load
    last, spare = folder / "layer_2.safetensors", folder / "layer_3.safetensors"
    for change, message in (
        (lambda: shutil.copy(last, spare), "has only 3 layers"),
        (lambda: last.write_bytes(spare.rename(tmp_path / "away").read_bytes()[:-9]), "truncated or damaged"),
        (last.unlink, "It has no layer_2.safetensors"),
        ((folder / "config.yaml").unlink, "but no config.yaml"),
    ):
        change()
        with pytest.raises(rk.FileError, match=message):
            load(folder)


def test_an_mlp_output_before_its_norm_is_refused():
    with pytest.raises(rk.FileError, match="normalises or scales"):
        prober("gemma2").sae.load(DATA / "llama/relu")


def test_the_hub_is_read_and_then_the_cache(tmp_path, monkeypatch):
    listing = copied(tmp_path, "gemma2/scope", lambda text: text.replace("- ", "- hf://lab/sets/gemma2/scope/"))
    names = {"lab/sets/llama/cross-layer": "llama/cross-layer", "lab/listing": "gemma2/scope"}

    def check():
        for source, name in names.items():
            p, _, expected = case(name)
            agrees(p, p.sae.load(source, corpus=SAMPLE), expected)

    with running(monkeypatch, tmp_path) as hub:
        hub.folders = {"lab/sets": DATA, "lab/listing": listing}
        check()
        assert (
            prober("llama").sae.load("lab/sets/llama/cross-layer", corpus=SAMPLE).coders[0].scan
            == "lab/sets//llama/cross-layer"
        )
        prober("llama").sae.load("lab/sets/llama/relu", site="blocks.1.mlp.hook_in", corpus=SAMPLE)
        assert hub.count("GET .*/relu/layer_") == 1
    check()


def test_the_command_line_checks_a_set_and_runs_one_layer(rikugan, tmp_path):
    tiny.save(tmp_path, tiny.llama(hidden_size=16))
    code, out, _ = rikugan("sae", "check", tmp_path, DATA / "llama/relu", "--json")
    assert (code, len(json.loads(out)["layers"])) == (1, 3)
    assert "--site blocks.0.mlp.hook_in" in rikugan("sae", "run", tmp_path, DATA / "llama/relu", "a b")[2]
    assert rikugan("sae", "run", tmp_path, DATA / "llama/relu", "a b", "--site", "blocks.0.mlp.hook_in")[0] == 0
