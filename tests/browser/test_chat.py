"""The Chat workspace, against a real server: SmolLM2 for the main job, and tiny models for the rest."""

import asyncio
import re
import runpy
import threading

import pytest
from support import families, tiny
from support.serving import serving

import rikugan as rk
from rikugan.methods.lenses import live
from rikugan.server.background import Server
from rikugan.server.settings import Settings

QUESTION = "What is the capital of the country where the Eiffel Tower stands?"
HOSTILE = "</script><img src=x onerror=alert(1)>\x1b[2J\"'"
REPLIES = "s.chat.turns.map(turn => turn.replies.map(reply => reply.text))"
COLUMNS = "Object.values(s.heard[s.chat.shown])[0].columns"
OVERLAPS = """() => {
    const boxes = [...document.querySelectorAll('.cloud .word')].map(word => word.getBoundingClientRect());
    const meet = (a, b) => a.left < b.right && b.left < a.right && a.top < b.bottom && b.top < a.bottom;
    return [boxes.length, boxes.filter((a, i) => boxes.slice(0, i).some(b => meet(a, b))).length];
}"""


@pytest.fixture
def chat(open_tab):
    def opened(http):
        tab = open_tab(f"{http.base_url}#workspace=chat", refusals=True, reduced_motion="reduce")
        tab.do("sampling --max_tokens 6")
        return tab

    return opened


@pytest.fixture
def roomy():
    return rk.Prober(tiny.llama(max_position_embeddings=256), tiny.tokenizer())


def gate(prober, permits):
    """The model takes that many forward passes, and then waits for more to be released."""
    semaphore = threading.Semaphore(permits)
    prober.model.register_forward_pre_hook(lambda *_: semaphore.acquire(timeout=60) and None)
    return semaphore


def whole(rec):
    """A reply's text, which leaves out the bytes of a character that was never finished."""
    return "".join(live.reply_pieces(rec))


def send(tab, text):
    tab.page.get_by_label("Message").fill(text)
    tab.page.keyboard.press("Enter")


def button(tab, name):
    return tab.page.get_by_role("button", name=name, exact=True)


def finished(tab, turns=1):
    tab.until(f"s.chat.turns.length === {turns} && !s.busy && !s.following && s.chat.turns.at(-1).replies[0].ending")


@pytest.mark.slow
def test_words_arrive_before_the_reply_ends_a_scrub_is_exact_and_a_swap_changes_the_reply(open_tab, smollm2):
    expected = smollm2.generate([{"role": "user", "content": QUESTION}], 30)
    with serving(smollm2) as http:
        tab = open_tab(str(http.base_url), refusals=True)
        page = tab.page
        button(tab, "Chat").click()
        button(tab, QUESTION).click()
        tab.until("document.querySelector('.cloud .word.reading') && s.chat.turns[0].replies[0].ending === null")
        finished(tab)
        [[reply]] = tab.state(REPLIES)
        assert "Paris" in reply
        assert expected.continuation.startswith(reply)
        assert re.search(r"fitted on \d+ prompts", page.locator(".lens-pane header").inner_text())

        stage, last = page.locator(".lenses"), tab.state(f"{COLUMNS}.length - 1")
        tab.do("seek 10")
        earlier = stage.screenshot()
        words, overlapping = page.evaluate(OVERLAPS)
        assert (words > 9, overlapping) == (True, 0)
        tab.do("play 20")
        tab.until("!s.playing")
        assert stage.screenshot() != earlier
        page.get_by_label("Token", exact=True).fill(str(tab.state(f"{COLUMNS}[10].position")))
        page.get_by_text(f"frame 10/{last}").wait_for()
        assert stage.screenshot() == earlier

        # The page's numbers are the library's.
        position, [*_, deepest] = tab.state(f"(c => [c.position, c.words])({COLUMNS}.find(c => c.said === ' Paris'))")
        layer = tab.state("s.status.lenses[0].layers.at(-1)")
        paris = next(word for word in deepest if word["text"] == "Paris")
        [[probs]] = next(smollm2.lens.jacobian().load().score_pieces(expected, [layer], [position]))
        assert paris["prob"] == pytest.approx(probs[paris["id"]].item(), rel=1e-3)
        tab.do(f"token {position}")
        page.locator(".cloud").get_by_role("group", name=f"Layer {layer}").get_by_text("Paris", exact=True).click()
        page.locator(".trace[data-exact=true]").wait_for()
        assert f"at token {position}, " in page.locator(".story").inner_text()

        tab.do("word France", "rewind")
        page.get_by_label("Swap with").fill("China")
        button(tab, "Swap").click()
        tab.terminal_shows("Control:")
        [[original, changed, control]] = tab.state(REPLIES)
        assert (original, "Beijing" in changed, "Beijing" in control) == (reply, True, False)
        assert "Beijing" in "".join(page.get_by_label("Reply 1.2").locator("mark").all_inner_texts())
        assert len({page.get_by_label(f"Reply 1.{n}").bounding_box()["y"] for n in (1, 2, 3)}) == 1


def test_a_chat_goes_on_from_any_reply_and_the_script_repeats_it(chat, roomy, tmp_path):
    folder = tiny.save(tmp_path / "tiny", roomy.model)
    with serving(rk.load(folder)) as http:
        tab = chat(http)
        tab.do('chat "a b"', "steer b 8", "ablate word a", "reply 1.2 continue", 'chat "b a"')
        first, [second] = tab.state(REPLIES)
        assert len(first) == 5
        assert first[1] != first[0]
        messages = tab.state("s.steps.at(-1).job.messages")
        assert [message["content"] for message in messages] == ["a b", first[1], "b a"]
        assert second == whole(roomy.generate(messages, 6))
        made = runpy.run_path(str(tab.download("export python", tmp_path))).values()
        assert {*first, second} <= {whole(rec) for rec in made if isinstance(rec, rk.Recording)}

        tab.page.get_by_label("Reply 1.2").get_by_text("Open in Explore").click()
        tab.until("s.workspace === 'explore' && s.loaded.info.id === s.chat.turns[0].replies[1].recording")
        assert tab.state("s.loaded.info.edits") != []
        tab.do("inspect head 1.1", "reply 1.1 continue")
        assert tab.state(f"[s.workspace, {REPLIES}]") == ["chat", [first]]
        tab.do("chats 1")
        assert tab.state(REPLIES) == [first, [second]]


@pytest.mark.slow
def test_a_held_reply_shows_nowhere_until_it_ends_and_a_stop_keeps_what_was_said(chat, roomy):
    with serving(roomy) as http:
        tab = chat(http)
        tab.do("hold on", "sampling --max_tokens 60")
        permits = gate(roomy, 30)
        send(tab, "a b")
        tab.until(f"s.heard[s.chat.shown] && {COLUMNS}.find(c => c.position === s.chat.position - 2)?.said")
        said = tab.do("word a") + tab.do("reply") + tab.do("pause") + tab.do("ledger").splitlines()[0]
        assert ("held back" in said, "•••" in said) == (True, True)
        assert "Held back" in tab.page.locator(".reply-text").inner_text()
        assert set(tab.page.locator(".token.generating").all_inner_texts()[1:]) == {"•••"}
        assert tab.page.locator(".moment dd").all_inner_texts() == ["•••", "•••"]
        assert not tab.attempt("reply 1 explore")["ok"]
        tab.page.get_by_role("button", name="Stop").click()
        tab.terminal_shows("cancel")
        permits.release(1)
        finished(tab)
        tab.page.keyboard.press("End")
        tab.page.get_by_text("Stopped.", exact=True).wait_for()
        assert "•••" not in tab.page.locator("main").inner_text()
        assert tab.state("s.steps.at(-1).job.max_tokens") == tab.state(f"{COLUMNS}.filter(c => c.said).length") < 60


@pytest.mark.slow
def test_a_reply_survives_a_dropped_socket_and_a_reload(chat, roomy, monkeypatch):
    from rikugan.server.transport.socket import Connection

    connections, serve = [], Connection.serve
    monkeypatch.setattr(
        Connection, "serve", lambda self: connections.append((self, asyncio.get_running_loop())) or serve(self)
    )
    expected = whole(roomy.generate([{"role": "user", "content": "a b"}], 40))
    with serving(roomy) as http:
        tab = chat(http)
        tab.do("chat b", "chat new", "sampling --max_tokens 40")
        permits = gate(roomy, 3)
        send(tab, "a b")
        tab.until("s.chat.turns.length")
        connection, loop = connections[0]
        asyncio.run_coroutine_threadsafe(connection._socket.close(1011), loop).result()
        tab.page.get_by_text("Reconnecting").wait_for(state="attached")
        permits.release(20)
        tab.until(f"{COLUMNS}.filter(c => c.said).length > 5")
        tab.page.get_by_label("Message").fill("a draft")
        tab.page.reload()
        assert "still being written" in tab.attempt("chat b")["text"]
        permits.release(100)
        finished(tab)
        assert tab.state(REPLIES) == [[expected]]
        positions = tab.state(f"{COLUMNS}.map(c => c.position)")
        assert positions == list(range(positions[0], positions[-1] + 1))
        assert tab.page.get_by_label("Message").input_value() == "a draft"


@pytest.mark.slow
def test_a_chat_outlives_its_server_and_is_saved_with_the_investigation(chat, open_tab, roomy, tmp_path):
    work = f"[s.workspace, s.chat, {COLUMNS}]"
    with serving(roomy, folders=(tmp_path,)) as http:
        tab = chat(http)
        tab.do("chat b", "chat new", 'chat "a b" --temperature 1', "swap a b", "reply 1.3", "seek 3", "word a")
        assert "2 chats" in tab.do("save talk")
        before = tab.state(work)
    with Server(roomy, None, Settings(port=http.base_url.port)):
        tab.page.reload()
        tab.do("info")
        assert tab.state(work) == before
    with serving(roomy, folders=(tmp_path,)) as http:
        fresh = open_tab(str(http.base_url), refusals=True)
        fresh.do("open talk")
        assert fresh.state(work) == before
        fresh.do("steer a")


@pytest.mark.slow
def test_a_chat_that_outgrows_the_context_says_so_and_keeps_its_history_and_draft(chat, llama, tmp_path):
    with serving(llama, folders=(tmp_path,)) as http:
        tab = chat(http)
        assert "at most 64 tokens" in tab.do("chat a --max_tokens 99")
        assert "at most 64 tokens" in tab.page.locator(".reply-note").inner_text()
        before = tab.state("s.chat.turns")
        send(tab, "b a b")
        assert "context" in tab.page.get_by_role("alert").inner_text()
        assert tab.state("[s.chat.turns, s.chat.draft, s.busy]") == [before, "b a b", None]
        button(tab, "New chat").click()
        button(tab, "Send").click()
        finished(tab)
        assert tab.state("[s.chat.turns[0].user, s.chat.draft, s.chat.earlier]") == ["b a b", "", [before]]


@pytest.mark.slow
def test_a_replay_plays_offline_and_hostile_text_stays_text(chat, open_tab, roomy, tmp_path):
    tokenizer = tiny.tokenizer()
    tokenizer.add_tokens([f" word{letter}" for letter in "abcdefghijk"])  # more than a layer lists
    with serving(rk.Prober(roomy.model, tokenizer)) as http:
        tab = chat(http)
        send(tab, HOSTILE)
        finished(tab)
        tab.do("steer a 4", "seek 5")
        file = tab.download("export chat", tmp_path)
        replay = open_tab(file.as_uri(), offline=True)
        replay.do("reply 1.2", "seek 5")
        assert replay.state(f"[s.workspace, {REPLIES}]") == ["chat", tab.state(REPLIES)]
        assert replay.do("ledger") == tab.do("ledger")
    for each in (tab, replay):
        assert each.page.locator(".user-message").inner_text() == HOSTILE.replace("\x1b", "\\x1b")
        assert each.page.locator("main img").count() == 0
    replay.do("reply 1.2", "rewind")
    replay.page.locator(".ledger button").nth(2).click()
    replay.page.locator(".trace[data-exact=false]").wait_for()
    cells = "canvas => [...canvas.getContext('2d').getImageData(0, 0, canvas.width, canvas.height).data]"
    assert set(replay.page.locator(".trace canvas").evaluate(cells)[3::4]) == {0, 255}, "unlisted cells stay clear"
    replay.page.wait_for_url(re.compile("word="))
    linked = open_tab(replay.page.url, offline=True)
    assert linked.do("ledger") == replay.do("ledger")
    assert linked.state("[s.chat.shown, s.chat.word]") == replay.state("[s.chat.shown, s.chat.word]")
    replay.do("play 20")
    replay.until(f"!s.playing && s.chat.position === {COLUMNS}.at(-1).position")
    for line, reason in {"chat a": "needs a model", "steer a": "needs a model", "reply 1.2 explore": "only"}.items():
        assert reason in replay.attempt(line)["text"]
    replay.do("reply 1.1 explore", "inspect head 1.1")
    assert [url for url in replay.requests if not url.startswith(("blob:", "data:"))] == [file.as_uri()]


@pytest.mark.slow
def test_a_model_with_only_the_logit_lens_says_so_and_can_fit_one(chat, tmp_path):
    tokenizer = tiny.tokenizer()
    tokenizer.chat_template = None
    model = tiny.llama(seed=7, max_position_embeddings=32)  # the fit samples its prompts as long as the context allows
    with serving(rk.Prober(model, tokenizer)) as http:
        tab = chat(http)
        page = tab.page
        assert "plain continuation" in page.locator(".welcome").inner_text()
        assert "MB" in page.get_by_label("Recommended model").get_by_role("button").inner_text()
        tab.do("chat a b")
        assert "no other lens yet" in page.locator(".lens-pane header").inner_text()
        button(tab, "Fit a Jacobian lens").click()
        page.locator(".lens-pane").get_by_text("fitted on 16 prompts").wait_for()
        button(tab, "+ Logit lens beside it").click()
        page.locator(".cloud").nth(1).wait_for()
        tab.do("lens fit --prompts 5000")
        button(tab, "Stop").click()
        button(tab, "Resume").wait_for()


@pytest.mark.slow
def test_keys_drive_it_and_a_mistake_names_its_fix_and_changes_nothing(chat, roomy):
    with serving(roomy) as http:
        tab = chat(http)
        assert "no reply yet" in tab.attempt("seek 0")["text"]
        keyboard = tab.page.keyboard
        keyboard.press("/")
        keyboard.type("a b\n")
        finished(tab)
        keyboard.press("Escape")
        last = tab.state(f"{COLUMNS}.length - 1")
        for key, frame in (("Home", 0), ("ArrowRight", 1), ("End", last), ("ArrowLeft", last - 1), ("Space", last)):
            keyboard.press(key)
            tab.page.get_by_text(f"frame {frame}/{last}").wait_for()
        for key, then in (("ArrowUp", "s.chat.word"), ("t", "s.chat.view === 'trace'"), ("Escape", "!s.chat.word")):
            keyboard.press(key)
            tab.until(then)
        assert tab.state("s.log.map(entry => entry.line.split(' ')[0])") == ["sampling", "chat", "word", "word"]

        snapshot = "JSON.stringify([s.workspace, s.chat, s.steps])"
        before = tab.state(snapshot)
        mistakes = {
            'chat ""': "empty",
            "chat a --temperature -1": "0 or more",
            "sampling --max_tokens 0": "from 1 to",
            f"seek {last + 1}": f"from 0 to {last}",
            "steer a --token 0": "In this turn",
            "steer a 1000": "from -100 to 100",
            "steer #300": "300",
            "swap a a": "different",
            "lens tuned": "lens fit tuned",
            "lens logit logit": "different",
            "reply 2.1": "no reply 2.1",
            "view trace": "word",
            "workspace chta": "Did you mean `chat`",
            "goto layer 9": "from 0 to 2",
        }
        for line, fix in mistakes.items():
            result = tab.attempt(line)
            assert (result["ok"], fix in result["text"]) == (False, True), (line, result)
        assert tab.state(snapshot) == before

        tab.do("unload", "seek 1", "ledger")
        assert "No model is loaded" in tab.attempt("chat a")["text"]
        tab.do("chat new")
        tab.page.get_by_role("heading", name="No model is loaded").wait_for()


@pytest.mark.slow
def test_a_classifier_says_that_it_cant_chat(chat):
    with serving(rk.Prober(*families.build("vit"))) as http:
        tab = chat(http)
        tab.page.get_by_role("heading", name="This model can't chat").wait_for()
        assert "can't chat" in tab.attempt("chat a")["text"]


@pytest.mark.slow
def test_the_script_repeats_a_reply_that_was_stopped_after_a_reload_and_its_changes(chat, roomy, tmp_path):
    p = rk.load(tiny.save(tmp_path / "tiny", roomy.model))
    with serving(p) as http:
        tab = chat(http)
        tab.do("sampling --max_tokens 60")
        permits = gate(p, 30)
        send(tab, "a b")
        tab.until(f"s.heard[s.chat.shown] && {COLUMNS}.some(c => c.said)")
        tab.page.reload()
        tab.page.get_by_role("button", name="Stop").click()
        tab.terminal_shows("cancel")
        tab.do("cancel")
        permits.release(10_000)
        finished(tab)
        assert tab.state("s.chat.turns[0].replies[0].ending") == "cancelled"
        tab.do("seek 1", "steer b 8")
        made = runpy.run_path(str(tab.download("export python", tmp_path))).values()
        assert [[whole(rec) for rec in made if isinstance(rec, rk.Recording)][-3:]] == tab.state(REPLIES)


@pytest.mark.slow
def test_a_picked_word_is_not_carried_to_another_models_reply(chat, roomy, tmp_path):
    first, second = (tiny.save(tmp_path / name, roomy.model) for name in ("first", "second"))
    with serving(rk.load(first), folders=(tmp_path,)) as http:
        tab = chat(http)
        tab.do("chat a", "word b", "chat b", "reply 1")
        assert tab.state("s.chat.word.text") == "b"
        tab.do(f"load {second}", "chat a")
        assert tab.state("s.chat.word") is None
        tab.do("word a", "view trace", "reply 1")
        assert tab.state("[s.chat.word, s.chat.view]") == [None, "cloud"]
