"""What an evaluation says of the heads that a plan removes or breaks."""

import pytest


@pytest.mark.slow
def test_the_command_counts_lost_heads_and_then_names_them(gpt2, rikugan, tmp_path):
    (text := tmp_path / "text.txt").write_text("We travel in time, and the time that we travel in is our own.")
    _, out, _ = rikugan("prune", gpt2.shape.name, "--drop", "0,11", "--no-heal", "--corpus", text, "--held-out", text)
    assert "induction heads: lost 1 of 12 (head 11.10); 11 kept but under half as strong (heads 5.0, 5.1, " in out
    assert "previous-token heads: lost none of 5; 5 kept but under half as strong" in out
