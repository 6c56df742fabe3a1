"""What the server makes of models that write nothing, and of a client's images."""

import shlex

import pytest
import torch
from support import encoders, image_encoders, seq2seq
from support.serving import complaint, serving, socket_to
from typer.testing import CliRunner

import rikugan as rk
from rikugan.cli import app
from rikugan.model.inputs.images import sample_image
from rikugan.server.models.history import PastLoad


def test_a_masked_model_opens_on_a_mask_and_is_asked_there():
    with serving(rk.Prober(*encoders.build())) as http, socket_to(http) as client:
        status = http.get("status").json()
        assert (status["mask"], status["lenses"]) == ("[MASK]", [])
        report = client.perform(type="why", recording=status["opening"], until="scores")["result"]
        assert report["tokens"][report["question"]["position"]].strip() == "[MASK]"
        compared = client.perform(type="why", recording=status["opening"], like=status["opening"])
        assert "Only embeddings" in complaint(compared)


def test_a_clients_text_is_never_read_as_an_images_file(tmp_path):
    sample_image().save(file := tmp_path / "private.png")
    with serving(rk.Prober(*image_encoders.build("dinov2"))) as http, socket_to(http) as client:
        asked = client.perform(type="why", recording=http.get("status").json()["opening"], target=str(file))
        assert "can't name a file" in complaint(asked)


def test_an_index_follows_no_link_out_of_the_servers_folders(tmp_path):
    (photos := tmp_path / "served" / "photos").mkdir(parents=True)
    sample_image().save(tmp_path / "private.png")
    (photos / "link.png").symlink_to(tmp_path / "private.png")
    p = rk.Prober(*image_encoders.build("dinov2"))
    with serving(p, folders=(photos.parent,)) as http, socket_to(http) as client:
        built = client.perform(type="index", site="blocks.0.mlp.hook_post", corpus={"source": "images:photos"})
        assert "link.png is a link" in complaint(built)


def test_a_class_is_found_by_its_name_and_failing_that_by_its_number():
    p = rk.Prober(*encoders.build(task="classify-text", id2label={0: "1", 1: "2", 2: "best"}))
    with serving(p) as http, socket_to(http) as client:
        pairs = [{"clean": "the cat sat", "answer": answer} for answer in ("1", "0", "best")]
        rows = http.post("probe/align", json={"pairs": pairs}).json()
        assert [(row["answer"], row["problem"], row["spaced"]) for row in rows] == [
            ([name], None, None) for name in ("1", "1", "best")
        ]
        job = client.perform(type="probe", method="ablate", pairs=pairs[:1])
        table = http.get(f"probe/{job['id']}/table").text
    effects = [float(line.split(",")[2]) for line in table.splitlines()[1:]]
    assert effects == pytest.approx(
        p.causal.ablate().run("the cat sat", rk.ClassScore(0))["effect"].flatten().tolist(), abs=1e-4
    )


def test_a_masked_model_is_indexed_pruned_and_exported_on_the_built_in_text(tmp_path):
    p, text = rk.Prober(*encoders.build()), {"source": "built-in", "window": 32, "windows": 2}
    with serving(p, folders=(tmp_path,)) as http, socket_to(http) as client:
        assert client.perform(type="index", site="blocks.0.mlp.hook_post", corpus=text)["state"] == "complete"
        made = client.perform(type="prune", task="export", corpus=text, plan={"drop": [1]}, folder="small")["result"]
    expected = p.prune.evaluate([1], rk.Corpus(rk.sample_text(), 32, 2), quick=True).metadata
    assert made["quality"]["kl"] == pytest.approx(expected["kl"])
    assert made["exported"]["python"].startswith("AutoModelForMaskedLM.")


@pytest.mark.slow
def test_labels_make_clip_a_classifier_in_the_server_its_script_and_its_command_line(tmp_path):
    model, processor = image_encoders.build("clip")
    for part in (model, processor):
        part.save_pretrained(folder := tmp_path / "clip")
    sample_image().save(image := tmp_path / "ball.png")
    given = [processor(text=[f"a photo of {x}"], images=sample_image(), return_tensors="pt") for x in ("a cat", "b")]
    with torch.no_grad():
        expected = torch.cat([model(**each).logits_per_image[0] for each in given]).softmax(0)
    with serving(rk.load(folder), folders=(tmp_path,)) as http, socket_to(http) as client:

        def load(labels):
            assert client.perform(type="load", name="clip", zero_shot=labels)["state"] == "complete"
            return http.get("status").json()["held"]

        (held,) = load(["a cat, b"])
        attached = {"id": http.put("images", content=image.read_bytes()).json()["id"], "name": "ball.png"}
        probe = {"type": "probe", "id": "first", "method": "regions", "options": {"across": 1}, "image": attached}
        assert client.perform(**probe)["state"] == "complete"
        assert load(["c", "d, e"])[0]["labels"] == ["c", "d, e"]
        step = {"model": held["model"]["id"], "revision": None, "dtype": "float32", "task": "classify", "probe": probe}
        assert "zero_shot=['a cat', 'b']" in http.post("export/python", json={"steps": [], "probes": [step]}).text
        assert "different texts" in complaint(client.perform(type="load", name="clip", zero_shot=["a, a"]))
        assert http.get("health").json()["ready"]
        assert load([])[0]["model"]["traits"]["output"] == "embedding"
    name, *options = held["command_words"]
    assert f"{expected[0]:7.2%}  a cat" in CliRunner().invoke(app, ["run", name, str(image), *options]).output


def test_a_command_line_has_all_that_the_model_was_loaded_with():
    arguments = {"base": "my base", "quantization_config": "nf4"}
    past = PastLoad(name="lora", revision=None, label=None, dtype="bfloat16", arguments=arguments)
    assert shlex.join(past.words) == "lora --dtype bfloat16 --base 'my base' --quantize nf4"
    assert past.model_copy(update={"arguments": {"quantization_config": {"load_in_4bit": True}}}).words is None


def test_both_halves_of_a_decoders_block_count_all_its_parameters():
    model, tokenizer = seq2seq.build("t5")
    with serving(rk.Prober(model, tokenizer)) as http:
        found = http.get("prune").json()
    assert found["problem"] is None
    assert found["layer_parameters"][5:] == [sum(x.numel() for x in model.decoder.block[1].parameters())] * 2
