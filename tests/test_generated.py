import runpy
from pathlib import Path


def test_the_pages_message_types_match_the_servers():
    generator = runpy.run_path(str(Path(__file__).parents[1] / "scripts" / "generate_types.py"))
    assert generator["TARGET"].read_text() == generator["typescript"](), "Run `make types`."
