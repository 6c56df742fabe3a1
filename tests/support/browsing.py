"""A real Chromium on the page, watched for console errors and outside requests. The benchmarks use it too."""

import io
import runpy
from contextlib import contextmanager
from pathlib import Path

from PIL import Image
from playwright.sync_api import sync_playwright

FINDER = runpy.run_path(str(Path(__file__).parents[2] / "scripts" / "find_browser.py"))
NO_ANTIALIASING = """{
    const real = HTMLCanvasElement.prototype.getContext;
    HTMLCanvasElement.prototype.getContext = function (kind, options) {
        return real.call(this, kind, kind === "webgl2" ? { ...options, antialias: false } : options);
    };
}"""


@contextmanager
def chromium(path, *flags):
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=path, args=[*FINDER["QUIET_FLAGS"], *flags])


class Tab:
    def __init__(self, browser, url, *, before_load=None, antialias=True, **options):
        # Every frame of a camera move is drawn in software, so a test asks for motion only if it is about that.
        usual = {"viewport": {"width": 1280, "height": 720}, "reduced_motion": "reduce"}
        self.context = browser.new_context(**usual | options)
        self.context.set_default_timeout(90_000)
        if not antialias:
            self.context.add_init_script(NO_ANTIALIASING)
        self.page = self.context.new_page()
        self.errors, self.requests = [], []
        self.context.on("console", lambda message: message.type == "error" and self.errors.append(message.text))
        self.context.on("request", lambda request: self.requests.append(request.url))
        self.page.on("websocket", lambda socket: self.requests.append(socket.url))
        self.page.on("pageerror", lambda error: self.errors.append(f"uncaught: {error}"))
        if before_load:
            before_load(self.page)
        self.page.goto(url)

    def attempt(self, line):
        return self.page.evaluate("line => rikugan.exec(line)", line)

    def do(self, *lines):
        for line in lines:
            result = self.attempt(line)
            assert result["ok"], f"{line}: {result['text']}"
        return result["text"]

    def state(self, expression):
        return self.page.evaluate(f"() => {{ const s = rikugan.debug.state(); return {expression} }}")

    def until(self, expression):
        self.page.wait_for_function(f"() => {{ const s = rikugan.debug.state(); return {expression} }}")

    def stats(self):
        return self.page.evaluate("() => rikugan.debug.stats()")

    def type(self, line):
        """Into the real terminal, and wait until everything typed so far has run."""
        self.page.locator(".xterm").click()
        self.page.keyboard.type(line)
        self.page.keyboard.press("Enter")

    def terminal_shows(self, text):
        """Whatever the line breaks."""
        shows = "text => document.querySelector('.xterm-rows').innerText.replace(/\\s/g, '').includes(text)"
        self.page.wait_for_function(shows, arg="".join(text.split()))

    def download(self, line, folder):
        with self.page.expect_download() as download:
            self.do(line)
        download.value.save_as(path := folder / download.value.suggested_filename)
        return path

    def pixels(self):
        return Image.open(io.BytesIO(self.page.screenshot())).convert("RGB")

    def hover(self, x, y):
        """The tooltip's lines there."""
        self.page.mouse.move(x, y)
        self.page.evaluate("() => new Promise(done => requestAnimationFrame(() => setTimeout(done)))")
        return self.page.evaluate("() => document.querySelector('.tooltip')?.innerText.split('\\n') ?? []")

    def outside_requests(self):
        local = ("http://127.0.0.1:", "ws://127.0.0.1:", "blob:", "data:", "file:")
        return [url for url in self.requests if not url.startswith(local)]
