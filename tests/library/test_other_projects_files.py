"""Lenses and dictionaries in the forms that their authors' packages leave them in."""

import hashlib
import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from support import tiny

import rikugan as rk
from rikugan.methods.lenses import locations
from rikugan.methods.lenses.files import published

pytestmark = pytest.mark.filterwarnings("ignore:This dictionary fits poorly")
DATA = Path(__file__).parents[1] / "data" / "sae"
MAIN, STEP = "a" * 40, "b" * 40


def test_a_folder_stands_for_the_lens_in_it(llama, tmp_path):
    matrix = torch.randn(32, 32)
    torch.save({"J": {1: matrix}, "n_prompts": 3}, tmp_path / "lens.pt")
    torch.save({"J": {1: -matrix}}, tmp_path / "other.pt")
    assert llama.lens.jacobian().load(tmp_path).matrices[1].equal(matrix)
    (tmp_path / "lens.pt").rename(tmp_path / "one.pt")
    with pytest.raises(rk.FileError, match=r"holds one\.pt, other\.pt"):
        llama.lens.jacobian().load(tmp_path)


def test_a_fits_checkpoint_is_the_mean_over_its_prompts(llama, tmp_path):
    matrix = torch.randn(32, 32)
    torch.save({"jacobian_sum": {1: 4 * matrix}, "n_done": 4, "next_idx": 5}, tmp_path / "fit.pt")
    lens = llama.lens.jacobian().load(tmp_path / "fit.pt")
    assert (lens.n_prompts, lens.matrices[1].equal(matrix)) == (4, True)
    torch.save({"jacobian_sum": {1: 0 * matrix}, "n_done": 0}, tmp_path / "fit.pt")
    with pytest.raises(rk.FileError, match="finished no prompt"):
        llama.lens.jacobian().load(tmp_path / "fit.pt")


@pytest.mark.parametrize("model", ["allenai/Olmo-3-1025-7B", "allenai/Olmo-3-1125-32B"])
def test_a_lens_that_was_fitted_on_a_faulty_model_is_not_offered(model):
    assert published.published_for(model) is None
    with pytest.raises(rk.FileError, match="YaRN to the wrong layers"):
        locations.download(model)


@pytest.fixture
def at(monkeypatch, tmp_path):
    """GPT-2's name at a commit of the hub, whose cache knows two branches and the published lens."""

    def cached_file(repository, file, revision):
        if repository == published.REPOSITORY:
            return tmp_path / "published.pt"
        return {"main": tmp_path / MAIN / file, "step1000": tmp_path / STEP / file}.get(revision)

    def bound(commit, seed=0):
        model = tiny.llama(seed)
        model.name_or_path = model.config.name_or_path = "openai-community/gpt2"
        return rk.Prober(model, revision=commit)

    torch.save({"J": {1: torch.eye(32)}, "n_prompts": 9}, tmp_path / "published.pt")
    monkeypatch.setattr(locations.hub, "cached_file", cached_file)
    return bound


def tuned_folder(folder, **config):
    config |= {"base_model_name_or_path": "gpt2", "d_model": 32, "num_hidden_layers": 3}
    (folder / "config.json").write_text(json.dumps(config))
    torch.save(torch.nn.ModuleList(torch.nn.Linear(32, 32) for _ in range(3)).state_dict(), folder / "params.pt")
    return folder


def test_a_step_of_training_does_not_get_the_published_lens(at):
    assert at(MAIN).lens.jacobian().load().n_prompts == 9
    with pytest.raises(rk.FileError, match="is for the main revision"):
        at(STEP).lens.jacobian().load()


@pytest.mark.parametrize(
    ("stated", "own", "other"), [("step1000", STEP, MAIN), (None, MAIN, STEP), ("bbbbbbb", STEP, MAIN)]
)
def test_a_tuned_lens_is_for_its_own_revision(at, tmp_path, stated, own, other):
    folder = tuned_folder(tmp_path, base_model_revision=stated)
    assert at(own).lens.tuned().load(folder).matrices[1].shape == (32, 32)
    with pytest.raises(rk.FileError, match=f"Load the model with revision='{stated or 'main'}'"):
        at(other).lens.tuned().load(folder)


def test_a_tuned_lens_that_names_no_revision_is_known_by_its_hash(at, tmp_path):
    printed = np.array_str(at(STEP).model.lm_head.weight.detach().cpu().numpy(), precision=1)
    folder = tuned_folder(tmp_path, unembed_hash=hashlib.sha256(printed.encode()).hexdigest())
    assert at(STEP).lens.tuned().load(folder).matrices[1].shape == (32, 32)
    with pytest.raises(rk.FileError, match="other weights"):
        at(MAIN, seed=1).lens.tuned().load(folder)


def test_a_dictionary_learning_folder_is_placed_by_its_names_or_by_the_user(llama, tmp_path):
    def load(source, **options):
        return llama.sae.load(source, corpus=rk.Corpus([tiny.IDS]), **options)

    folder = shutil.copytree(DATA / "dictionary_learning-standard", tmp_path / "mlp_out_layer2" / "10_16")
    (folder / "config.json").unlink()
    assert load(folder).site == "blocks.2.hook_mlp_out"
    (folder / "checkpoints").mkdir()
    checkpoint = shutil.copy(folder / "ae.pt", folder / "checkpoints" / "ae_100.pt")
    assert load(checkpoint).digest == load(folder).digest
    folder = folder.rename(tmp_path / "trainer_0")
    (folder / "config.json").write_text(json.dumps({"trainer": {"layer": 1, "submodule_name": None}}))
    with pytest.raises(rk.FileError, match=r"site='blocks\.1\.hook_resid_post'"):
        load(folder)
    assert load(folder, site="blocks.1.hook_attn_out").site == "blocks.1.hook_attn_out"
    torch.save({"bias": Path("code")}, folder / "ae.pt")
    with pytest.raises(rk.FileError, match="holds code"):
        load(folder)
