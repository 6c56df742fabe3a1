import base64
import io

import numpy as np
import pytest
import torch
from PIL import Image
from support import families, image_encoders
from support.tiny import close
from typer.testing import CliRunner

import rikugan as rk
from rikugan.cli import app
from rikugan.methods.index.cards import card_of

TOWER = "vision.blocks.0.mlp.hook_post"
CASES = {
    "tower": (lambda: families.build("llava"), TOWER),
    "image tokens": (lambda: families.build("llava"), "blocks.1.mlp.hook_post"),
    "siglip": (lambda: image_encoders.build("siglip"), "blocks.1.mlp.hook_post"),
}


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    folder, dice = tmp_path_factory.mktemp("images"), np.random.default_rng(0)
    for number in range(5):
        blocks = Image.fromarray(dice.integers(0, 255, (4, 4, 3), dtype=np.uint8))
        blocks.resize((32 + 8 * number, 32), Image.Resampling.NEAREST).save(folder / f"{number}.png")
    return sorted(folder.iterdir())


@pytest.mark.parametrize("case", ["tower", *(pytest.param(case, marks=pytest.mark.slow) for case in list(CASES)[1:])])
def test_an_index_of_images_gives_each_units_best_patches_with_their_pictures_and_goes_on(case, files, tmp_path):
    p, site = rk.Prober(*CASES[case][0]()), CASES[case][1]
    p.index(site, files[:2], tmp_path, top=3, progress=False)
    index = p.index(site, files[0].parent, tmp_path, top=3, progress=False)
    recs = [p.run(file) for file in files]
    layouts = [rec.patches if case == "tower" else rec.layout for rec in recs]
    values = torch.stack([rec.read(site, "visual") for rec in recs])
    checked = 0
    for unit in range(len(index)):
        for example in (each for each in rk.Index(tmp_path).unit(unit).top if each.image):
            own, layout = values[example.window, :, unit], layouts[example.window]
            assert example.activation == pytest.approx(float(own.max()), abs=1e-4)
            assert example.image.box == pytest.approx(layout.boxes[own.argmax()], abs=1e-3)
            assert (example.image.name, example.image.size) == (files[example.window].name, layout.image_size)
            small = Image.open(io.BytesIO(base64.b64decode(example.image.thumbnail))).resize(
                (4, 4), Image.Resampling.BOX
            )
            whole = Image.open(files[example.window]).resize((4, 4), Image.Resampling.BOX)
            assert np.abs(np.asarray(small, float) - np.asarray(whole)).mean() < 12
            checked, last = checked + 1, unit
    assert checked > len(index)
    assert case == "image tokens" or index.info.n_tokens == values.shape[:2].numel()
    assert any(each.image for each in card_of(p.binding, index, last, recs[0]).top)
    assert not p.run(files[0], index.edit(last, clamp=0)).read(site, "visual")[:, last].any()
    with pytest.raises(rk.ArgumentError, match="doesn't start with them"):
        p.index(site, files[::-1], tmp_path, top=3, progress=False)


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:This dictionary fits poorly")
def test_a_dictionary_is_trained_read_edited_and_indexed_in_a_tower(files, tmp_path):
    p, site = rk.Prober(*families.build("llava")), "vision.blocks.0.hook_resid_post"
    sae = p.sae.topk(site, features=12, k=2).fit(files, tokens=512, progress=False)
    assert (sae.quality.n_tokens, sae.quality.loss is None) == (5 * 16, False)
    sae.save(tmp_path / "a.sae")
    sae, rec = p.sae.load(tmp_path / "a.sae"), p.run(files[0])
    found = sae.run(files[0])
    close(found["codes"], sae.dictionary.encode(rec[site]))
    assert found["ordinary"].nonzero().flatten().tolist() == list(rec.patches.visual)
    feature = int(found["codes"][1:].sum(0).argmax())
    moved = rec[site] - p.run(files[0], sae.edit(ablate=[feature]))[site]
    close(moved[1:], found["codes"][1:, [feature]] * sae.dictionary.tensors["W_dec"][feature])
    assert p.index(sae, files, tmp_path / "index", progress=False).unit(feature).top[0].image
    assert sae.profile(files, progress=False).metadata["n_tokens"] == 5 * 16
    coder = p.sae.transcoder("vision.blocks.0.hook_mlp_out", features=8, k=2).fit(files, tokens=256, progress=False)
    assert not p.run(files[0], coder.edit(clamp={0: 5.0})).logits(-1).equal(rec.logits(-1))


@pytest.mark.slow
def test_the_command_line_indexes_a_folder_of_images(files, tmp_path):
    for part in image_encoders.build("dinov2"):
        part.save_pretrained(tmp_path / "model")
    options = ["--corpus", files[0].parent, "--site", "blocks.1.mlp.hook_post", "--out", tmp_path / "out", "--unit", 3]
    ran = CliRunner().invoke(app, ["index", *map(str, [tmp_path / "model", *options])])
    assert ran.exit_code == 0, ran.exception
    assert "over 80 tokens" in ran.output
    assert ".png at (" in ran.output


def test_a_text_file_lists_images_for_a_model_that_reads_no_text(tmp_path):
    (tmp_path / "my photos").mkdir()
    for name, turn in (("é.JFIF", 0), ("b.png", 90), ("unlisted.png", 180)):
        rk.sample_image().rotate(turn).save(tmp_path / "my photos" / name)
    (listing := tmp_path / "list.txt").write_text('"my photos/é.JFIF"\r\n\r\nmy photos/b.png \r\n', "utf-16")
    p = rk.Prober(*image_encoders.build("dinov2"))
    built = p.index("blocks.0.mlp.hook_post", listing, tmp_path / "index")
    assert {example.image.name for example in built.unit(0).top} == {"é.JFIF", "b.png"}
    (tmp_path / "my photos" / "IMG_1.HEIC").touch()
    with pytest.warns(rk.RikuganWarning, match="1 HEIC"):
        p.index("blocks.0.mlp.hook_post", tmp_path / "my photos", tmp_path / "all")
