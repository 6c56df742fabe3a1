"""An adapter's folder in the page: loading it, chatting with it, and having it again after a restart."""

import json
import runpy

import pytest
import torch
import transformers
from support import hub, tiny
from support.adapters import adapted, lora
from support.serving import serving

import rikugan as rk

pytestmark = [
    pytest.mark.slow,
    pytest.mark.filterwarnings("ignore::rikugan.RikuganWarning", "ignore::UserWarning:peft"),
]
CURRENT = "s.status.model?.id.split('/').at(-1)"
REPLIES = "s.chat.turns.map(turn => turn.replies[0].text)"


def pick(tab, label, *answers):
    answers, picker = list(answers), tab.page.get_by_label("Model", exact=True)
    tab.page.on("dialog", answer := lambda dialog: dialog.accept(answers.pop(0)))
    picker.select_option(picker.locator("option", has_text=label).first.get_attribute("value"))
    tab.page.remove_listener("dialog", answer)


def test_an_adapter_is_picked_chatted_with_and_known_after_a_restart(open_tab, tmp_path):
    base = tiny.save(tmp_path / "base", tiny.llama(max_position_embeddings=256))
    (model := adapted(lora(), transformers.AutoModelForCausalLM.from_pretrained(base))).save_pretrained(
        tmp_path / "lora"
    )
    file, words = tmp_path / "lora" / "adapter_config.json", tiny.tokenizer()
    file.write_text(json.dumps(json.loads(file.read_text()) | {"base_model_name_or_path": "/gone/base"}))
    ids = words.apply_chat_template([{"role": "user", "content": "a b"}], add_generation_prompt=True)["input_ids"]
    expected = model.generate(input_ids=torch.tensor([ids]), max_new_tokens=4, do_sample=False)[0].tolist()

    with serving(rk.load(base), folders=(tmp_path,)) as http:
        tab = open_tab(str(http.base_url), refusals=True, reduced_motion="reduce")
        tab.do("tour off", "workspace chat", "sampling --max_tokens 4")
        assert "adapter for /gone/base" in (refusal := tab.attempt("load lora")["text"])
        assert "--base MODEL" in refusal
        assert "not a folder inside" in tab.attempt(f"load lora --base {tmp_path.parent}")["text"]
        pick(tab, "An adapter, on a base", "lora", "base")
        tab.until(f"!s.status.loading && {CURRENT} === 'lora'")
        assert f"an adapter on {base}" in tab.do("info")
        tab.do('chat "a b"', 'chat "b"')
        said, handle = tab.state(REPLIES), tab.state("s.status.model.fingerprint")
        tab.do("workspace explore", 'run "a b c"')
    tab.page.get_by_text("Reconnecting").wait_for()

    with serving(rk.load(base), port=http.base_url.port, folders=(tmp_path,)):
        tab.until(f"s.connection === 'open' && !s.status.loading && {CURRENT} === 'base'")
        script = runpy.run_path(str(tab.download("export python", tmp_path)))
        replies = [x.token_ids for x in script.values() if isinstance(x, rk.Recording)]
        assert (expected in replies, script["p"].shape.fingerprint) == (True, handle)
        tab.page.get_by_role("button", name="Load lora", exact=True).click()
        tab.until(f"!s.status.loading && s.status.model?.fingerprint === '{handle}'")
        tab.do('chat "c"')
        assert tab.state(REPLIES)[:2] == said


def test_revisions_of_one_model_are_held_side_by_side(open_tab, tmp_path, monkeypatch):
    with (
        hub.running(monkeypatch, tmp_path / "hf") as served,
        serving(rk.Prober(tiny.llama(), tiny.tokenizer())) as http,
    ):
        tab = open_tab(str(http.base_url), reduced_motion="reduce")
        for step in (1, 2):
            served.folders = {"EleutherAI/pythia-70m": tiny.save(tmp_path / str(step), tiny.llama(seed=step))}
            served.commit, served.branches = str(step) * 40, {f"step{step}"}
            assert f"Loaded EleutherAI/pythia-70m@step{step}." in tab.do(f"load pythia-70m@step{step} --keep")
        assert "Switched to" in tab.do("load pythia-70m@step1")
        assert tab.state("s.status.model.revision") == "1" * 40
        pick(tab, "Switch to pythia-70m@step2")
        tab.until(f"s.status.model.revision === '{'2' * 40}'")
