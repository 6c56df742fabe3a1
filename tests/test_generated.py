import runpy
from pathlib import Path

SCRIPTS = Path(__file__).parents[1] / "scripts"


def test_the_pages_message_types_match_the_servers():
    generator = runpy.run_path(str(SCRIPTS / "generate_types.py"))
    assert generator["TARGET"].read_text() == generator["typescript"](), "Run `make types`."


def test_every_released_name_argument_flag_and_route_is_still_there():
    interface = runpy.run_path(str(SCRIPTS / "list_interface.py"))
    released = interface["released"]()
    assert {
        "Prober.generate(1: max_tokens=200)",
        "Prober.generate(*: top_p)",
        "Prober.index(*: rebuild=False)",
    } <= released
    assert sorted(released - interface["facts"]()) == []
