"""The hand: made-up landmarks through the whole page, and the real tracker on Chromium's fake camera."""

import json
import re
from pathlib import Path

import pytest
from support import tiny
from support.flagged import BENCH, prune_tab
from support.serving import serving

import rikugan as rk
from rikugan.views.bundle import page_folder
from rikugan.views.export.html import single_file, write_site

MEDIA = Path(__file__).parents[3] / "shared" / "media"
CAMERA = ("--use-fake-device-for-media-stream", "--use-fake-ui-for-media-stream")
OPEN, CLOSED = 0.8, 0.1
STACK, TRAY = (0.35, 0.5), (1.05, 1.05)  # the hand overshoots the stage's corner

# In the tracker's place. It reports the frames of `window.shown` in turn, and then stays on the last.
PUPPET = """window.Hands = class {
  setOptions() {}
  async initialize() {}
  onResults(listener) { this.listener = listener }
  async send() {
    const frame = shown.length > 1 ? shown.shift() : shown[0];
    this.listener({ multiHandLandmarks: frame ? [frame] : [] });
  }
}"""
PLAY_IN_TIME = """async (frames) => {
  for (let began = performance.now(), at = 0; at < frames.length; at = Math.floor((performance.now() - began) / 40)) {
    window.shown = [frames[at]];
    await new Promise((done) => setTimeout(done, 10));
  }
}"""
NOTE_STREAMS = """window.shown = []; window.streams = [];
const open = MediaDevices.prototype.getUserMedia;
MediaDevices.prototype.getUserMedia = async function (wanted) {
  if (window.refusal) throw new DOMException("", refusal);
  streams.push(await open.call(this, wanted));
  return streams.at(-1);
}"""


def with_puppet(page):
    page.add_init_script(NOTE_STREAMS)
    page.route("**/assets/hands/hands.js", lambda route: route.fulfill(body=PUPPET, content_type="text/javascript"))


def landmarks(x, y, gap):
    """A hand whose knuckles point at this share of the stage."""
    points = [{"x": 0.8 - 0.6 * x, "y": 0.3 + 0.5 * y, "z": 0} for _ in range(21)]
    points[0]["y"] += 0.16  # 0.12 of the picture's width
    points[4]["x"] += 0.12 * gap
    return points


class Puppet:
    def __init__(self, tab):
        self.tab, self.page = tab, tab.page

    def start(self):
        self.show(None)
        self.page.get_by_role("button", name="Use your hand").click()
        self.says("Show one hand")

    def show(self, *frames):
        self.page.evaluate("frames => { window.shown = frames }", list(frames))
        self.page.wait_for_function("() => shown.length === 1")

    def says(self, text):
        self.page.locator(".hand").get_by_text(text).wait_for()

    def pick_up(self):
        """The layer in the middle of the stack."""
        self.show(landmarks(*STACK, OPEN))
        self.says("Put the ring on a layer")
        self.show(*[landmarks(*STACK, OPEN)] * 12)
        layer = int(self.page.locator(".hand-cursor").inner_text().split()[-1])
        self.show(landmarks(*STACK, CLOSED))
        self.says(f"Carry layer {layer} to the tray")
        return layer

    def carry_to_tray(self):
        path = [[a + (b - a) * step / 6 for a, b in zip(STACK, TRAY, strict=True)] for step in range(7)]
        self.show(*(landmarks(*point, CLOSED) for point in path))
        self.says("Open your fingers to remove")

    def settled_plan(self):
        self.tab.until(f"!{BENCH}.held")
        return self.tab.state(f"{BENCH}.plan.drop")

    def camera_is_off(self):
        self.page.wait_for_function("() => streams.every((stream) => !stream.active)")


@pytest.fixture(scope="module")
def url():
    with serving(rk.Prober(tiny.llama(num_hidden_layers=5), tiny.tokenizer())) as http:
        yield http.base_url


@pytest.fixture(scope="module")
def puppet_tab(browser, url):
    with prune_tab(browser, url, *CAMERA, before_load=with_puppet) as tab:
        yield tab


@pytest.fixture
def hand(puppet_tab):
    yield Puppet(puppet_tab)
    puppet_tab.page.evaluate("() => { delete document.hidden; window.refusal = null; window.isSecureContext = true }")
    puppet_tab.do("workspace prune")
    puppet_tab.attempt("prune restore all")
    if (stop := puppet_tab.page.get_by_role("button", name="Stop camera")).is_visible():
        stop.click()


def test_only_a_real_click_starts_the_camera(hand):
    before = hand.page.evaluate("() => streams.length")
    button = hand.page.get_by_role("button", name="Use your hand")
    button.evaluate("button => button.click()")
    assert not re.search("camera|webcam", json.dumps(hand.page.evaluate("() => rikugan.commands().map(c => c.name)")))
    assert button.get_attribute("aria-pressed") == "false"
    hand.start()
    assert hand.page.evaluate("() => streams.length") == before + 1


def test_a_pinch_a_carry_and_a_drop_remove_the_layer(hand):
    hand.start()
    layer = hand.pick_up()
    hand.carry_to_tray()
    assert hand.tab.state(f"{BENCH}.plan.drop") == []
    hand.show(landmarks(*TRAY, OPEN))
    assert hand.settled_plan() == [layer]
    entry = hand.tab.state(f"{BENCH}.log.at(-1)")
    assert (entry["actor"], entry["input"], entry["commits"]) == ("person", "hand", True)


ENDINGS = {
    "lost": lambda hand: hand.show(None),
    "back_open": lambda hand: hand.show(None, landmarks(*TRAY, OPEN)),
    "opened_elsewhere": lambda hand: hand.show(*[landmarks(0.8, 0.55, CLOSED)] * 20, landmarks(0.8, 0.55, OPEN)),
    "stopped": lambda hand: hand.page.get_by_role("button", name="Stop camera").click(),
    "unplugged": lambda hand: hand.page.evaluate(
        "() => streams.at(-1).getTracks()[0].dispatchEvent(new Event('ended'))"
    ),
    "hidden": lambda hand: hand.page.evaluate(
        """() => {
          Object.defineProperty(document, "hidden", { value: true, configurable: true });
          document.dispatchEvent(new Event("visibilitychange"));
        }"""
    ),
    "left": lambda hand: hand.tab.do("workspace explore"),
}


@pytest.mark.parametrize(
    "ending", [pytest.param(name, marks=[pytest.mark.slow] * (name != "lost")) for name in ENDINGS]
)
def test_every_other_end_of_a_carry_puts_the_layer_back(hand, ending):
    hand.start()
    hand.pick_up()
    hand.carry_to_tray()
    ENDINGS[ending](hand)
    assert hand.settled_plan() == []
    if ending in ("stopped", "unplugged", "hidden", "left"):
        hand.camera_is_off()
    if ending == "left":
        assert hand.tab.state("s.workspace") == "explore"


@pytest.mark.slow
@pytest.mark.slow
@pytest.mark.skipif(not MEDIA.exists(), reason="needs the shared signing clip")
def test_the_signing_clip_commits_nothing(hand):
    clip = json.loads((MEDIA / "signing-hand-landmarks.json").read_text())
    frames = [[{"x": (x + 250) / 960, "y": (y - 100) / 720, "z": z / 960} for x, y, z in frame] for frame in clip]
    hand.start()
    before = hand.tab.state(f"{BENCH}.log")
    hand.page.evaluate(PLAY_IN_TIME, frames)
    assert hand.page.locator(".hand-cursor").inner_text().startswith("Layer")
    assert hand.tab.state(f"{BENCH}.log") == before


def test_a_missing_or_busy_camera_and_an_insecure_page_are_explained(hand):
    hand.tab.do("prune hold 1", "prune drop")
    for fault, words in [
        ("window.refusal = 'NotFoundError'", "No camera was found"),
        ("window.refusal = 'NotReadableError'", "The camera is busy"),
        ("Object.defineProperty(window, 'isSecureContext', { value: false, writable: true })", "https and localhost"),
    ]:
        hand.page.evaluate(f"() => {{ {fault} }}")
        hand.page.get_by_role("button", name="Use your hand").click()
        hand.says(words)
    assert hand.settled_plan() == [1]


@pytest.mark.slow
def test_a_denied_camera_is_explained_and_loads_no_tracker(browser, url):
    with prune_tab(browser, url, CAMERA[0], "--use-fake-ui-for-media-stream=deny") as tab:
        tab.do("prune hold 1", "prune drop")
        tab.page.get_by_role("button", name="Use your hand").click()
        tab.page.get_by_role("alert").get_by_text("The camera was denied").wait_for()
        assert tab.state(f"{BENCH}.plan.drop") == [1]
        assert not [request for request in tab.requests if "/hands/" in request]


@pytest.mark.slow
@pytest.mark.skipif(not MEDIA.exists(), reason="needs the shared photograph of hands")
def test_the_real_tracker_finds_a_hand_and_loads_only_after_the_click(browser, url, tmp_path):
    (video := tmp_path / "hands.mjpeg").write_bytes((MEDIA / "hands.jpg").read_bytes() * 5)
    with prune_tab(browser, url, *CAMERA, f"--use-file-for-fake-video-capture={video}") as tab:
        assert not [request for request in tab.requests if "/hands/" in request]
        tab.page.get_by_role("button", name="Use your hand").click()
        tab.page.get_by_text("Hand found").wait_for()
        assert tab.page.locator(".hand-preview circle").count() == 21
        fetched = {request.rpartition("/")[2] for request in tab.requests if "/hands/" in request}
        assert fetched == {file.name for file in (page_folder() / "assets" / "hands").glob("hand*")}
        tab.page.get_by_role("button", name="Stop camera").click()
        tab.page.get_by_role("button", name="Use your hand").click()
        tab.page.get_by_text("Hand found").wait_for()


def test_the_tracker_ships_with_its_licence_and_stays_out_of_replays(llama, tmp_path):
    assert "Apache License" in (page_folder() / "assets" / "hands" / "LICENSE.mediapipe.txt").read_text()
    rec = llama.run("a b")
    assert "createMediapipeSolutionsWasm" not in single_file(rec)[0]
    write_site(tmp_path, {"one": rec})
    assert not (tmp_path / "assets" / "hands").exists()
