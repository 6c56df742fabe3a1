"""The page in headless Chromium at 1280×720, rendered in software, against a real server."""

from __future__ import annotations

import json
import statistics
from collections.abc import Iterator

from playwright.sync_api import Page, sync_playwright

import rikugan as rk
from benchmarks.measure import Figure
from scripts.find_browser import QUIET_FLAGS, installed

_VIEWS = {
    "level 1": "zoom macro",
    "level 2": "goto layer 4",
    "level 3, neurons": "zoom micro 5",
    "level 3, head": "goto head 9.5",
}
_STORY = "The old keeper climbed the stairs of the lighthouse, lit the lamp, and watched the ships go by. "

_ORBIT = """async () => {
  const canvas = document.querySelector(".scene canvas");
  const fire = (name, x, buttons) => canvas.dispatchEvent(new PointerEvent(name,
    { bubbles: true, clientX: x, clientY: 300, buttons, pointerId: 1, pointerType: "mouse" }));
  const [frames, start] = [rikugan.debug.stats().frames, performance.now()];
  fire("pointerdown", 400, 1);
  while (performance.now() - start < 3000) {
    fire("pointermove", 400 + 40 * Math.sin((performance.now() - start) / 300), 1);
    await new Promise(requestAnimationFrame);
  }
  fire("pointerup", 400, 0);
  return (rikugan.debug.stats().frames - frames) / ((performance.now() - start) / 1000);
}"""

# Reading a pixel waits for the software renderer, so the time includes the drawing itself.
_STEP = """async (line) => {
  const [frames, start] = [rikugan.debug.stats().frames, performance.now()];
  await rikugan.exec(line);
  while (rikugan.debug.stats().frames === frames) await new Promise(requestAnimationFrame);
  const gl = document.querySelector(".scene canvas").getContext("webgl2");
  gl.readPixels(0, 0, 1, 1, gl.RGBA, gl.UNSIGNED_BYTE, new Uint8Array(4));
  const elapsed = performance.now() - start;
  await new Promise((done) => setTimeout(done, 100));
  return elapsed;
}"""


def figures() -> Iterator[Figure]:
    cases: dict[str, dict[str, str | None]] = {
        "openai-community/gpt2": {
            "GPT-2, 40 tokens": 'generate "The Eiffel Tower is in" --max_tokens 40',
            "GPT-2, 1,000 tokens": None,
        },
        "HuggingFaceTB/SmolLM2-135M-Instruct": {
            "SmolLM2, 40 tokens": 'generate "The Eiffel Tower is in" --max_tokens 40'
        },
    }
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=installed(), args=[*QUIET_FLAGS, "--disable-gpu"])
        for model, prompts in cases.items():
            p = rk.load(model)
            long_prompt = p.processor.decode(p.processor.encode(_STORY * 47, verbose=False)[:1000])
            with p.serve(port=0, open_browser=False, block=False) as server:
                page = browser.new_page(viewport={"width": 1280, "height": 720})
                page.goto(server.url)
                for name, line in prompts.items():
                    _do(page, "tour off", line or f"run {json.dumps(long_prompt)}")
                    yield from _rendering(page, name)
                    if name == "GPT-2, 40 tokens":
                        yield _memory(page)
                page.close()


def _rendering(page: Page, name: str) -> Iterator[Figure]:
    calls, idle = [], 0
    for view, line in _VIEWS.items():
        _do(page, line)
        yield Figure(f"{name}: orbiting at {view}", page.evaluate(_ORBIT), " fps", at_least=10)
        _do(page, "focus")
        page.wait_for_timeout(300)
        before = page.evaluate("rikugan.debug.stats()")
        page.wait_for_timeout(1000)
        idle += page.evaluate("rikugan.debug.stats().frames") - before["frames"]
        calls.append(before["drawCalls"])
    yield Figure(f"{name}: most draw calls", max(calls), at_most=60)
    yield Figure(f"{name}: frames drawn while idle", idle, at_most=0)
    _do(page, "deselect", "zoom macro")
    steps = sorted(page.evaluate(_STEP, "step -1") for _ in range(20))
    note = f"median of 20; the slowest took {steps[-1]:.0f} ms"
    yield Figure(f"{name}: a step shown at level 1", statistics.median(steps), " ms", at_most=100, note=note)


def _memory(page: Page) -> Figure:
    """At level 2, where every scrub builds new textures and geometry."""
    devtools = page.context.new_cdp_session(page)

    def after_scrubs(count: int) -> float:
        _do(page, *(f"seek {7 * scrub % 40}" for scrub in range(count)), "seek 39", "clear")
        devtools.send("HeapProfiler.collectGarbage")
        usage = devtools.send("Runtime.getHeapUsage")
        return float(usage["usedSize"] + usage.get("backingStorageSize", 0))

    _do(page, "goto layer 4")
    before, textures = after_scrubs(40), page.evaluate("rikugan.debug.stats().textures")
    after = after_scrubs(200)
    note = f"{before / 1e6:.1f} MB before; textures {textures}, then {page.evaluate('rikugan.debug.stats().textures')}"
    return Figure("Page memory after 200 scrubs", after / before, "×", at_most=1.1, note=note)


def _do(page: Page, *lines: str) -> None:
    for line in lines:
        result = page.evaluate("line => rikugan.exec(line)", line)
        if not result["ok"]:
            raise RuntimeError(f"{line}: {result['text']}")
