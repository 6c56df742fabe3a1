"""What the server makes of models that write nothing, and of a client's images."""

from support import encoders, image_encoders
from support.serving import complaint, serving, socket_to

import rikugan as rk
from rikugan.model.inputs.images import sample_image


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
