"""Find a Chromium for the browser tests and benchmarks, installing one if there is none. Prints its path.

In order: RIKUGAN_BROWSER, PATH, Debian's package (as root), Playwright's own build. The headless shell comes first: it
draws the same pixels, and with no window of its own to draw it needs a quarter less of the processor.
"""

from __future__ import annotations

import os
import shutil
import subprocess
import sys
from importlib.util import find_spec
from pathlib import Path

_PACKAGES = ("chromium-headless-shell", "chromium")
_NAMES = (*_PACKAGES, "chromium-browser", "google-chrome", "google-chrome-stable", "chrome")
_MAC_CHROME = "/Applications/Google Chrome.app/Contents/MacOS/Google Chrome"

_FEATURES_OFF = (
    # The browser's own toolbar, which costs more than a second of CPU for every tab.
    "WebUIOmniboxPopup,WebUIOmniboxAimPopup,WebUIOmniboxFullPopup,InitialWebUI,WebUIReloadButton,PreloadTopChromeWebUI,"
    # Chromium reads only the last such list, so these repeat what matters of Playwright's.
    "AvoidUnnecessaryBeforeUnloadCheckSync,AvoidCorsURLLoaderRestartOnRedirect,DestroyProfileOnBrowserClose,"
    "HttpsUpgrades,HttpsFirstBalancedModeAutoEnable,LensOverlay,MediaRouter,PaintHolding,ThirdPartyStoragePartitioning,"
    "OptimizationHints,NetworkTimeServiceQuerying,AimEnabled,PreconnectToSearch"
)
QUIET_FLAGS = [
    "--disable-quic",
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-sync",
    f"--disable-features={_FEATURES_OFF}",
]


def installed() -> str | None:
    if setting := os.environ.get("RIKUGAN_BROWSER"):
        return shutil.which(setting) or sys.exit(f"RIKUGAN_BROWSER is {setting!r}, which is not a program.")
    return next(filter(None, map(shutil.which, (*_NAMES, _MAC_CHROME))), None) or _playwrights()


def install() -> None:
    if hasattr(os, "geteuid") and os.geteuid() == 0 and Path("/etc/debian_version").exists():
        environment = {**os.environ, "DEBIAN_FRONTEND": "noninteractive"}
        subprocess.run(["apt-get", "update", "-qq"], env=environment, check=False)
        for package in _PACKAGES:
            line = ["apt-get", "install", "-y", "-qq", "--no-install-recommends", package, "fonts-dejavu-core"]
            if subprocess.run(line, env=environment, check=False).returncode == 0:
                break
    if installed() is None:
        subprocess.run([sys.executable, "-m", "playwright", "install", "chromium"], check=False)


def _playwrights() -> str | None:
    if find_spec("playwright") is None:
        return None
    from playwright.sync_api import sync_playwright

    with sync_playwright() as playwright:
        return shutil.which(playwright.chromium.executable_path)


if __name__ == "__main__":
    if installed() is None:
        install()
    print(installed() or sys.exit("No Chromium could be found or installed. Set RIKUGAN_BROWSER to one."))
