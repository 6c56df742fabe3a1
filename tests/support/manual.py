"""The manual's fenced blocks, and a text to stand in for its book."""

import re
import shlex
from pathlib import Path

from rikugan.data.neutral import SENTENCES

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
BOOK = "\n".join([*SENTENCES, "For a long time the river rose."] * 8)


TERMINAL_PAGES = [
    "README.md",
    "docs/chat.md",
    "docs/probe.md",
    "docs/features-in-the-page.md",
    "docs/prune-workspace.md",
    "docs/why-in-the-page.md",
]
"""Their plain blocks are commands for the page's terminal."""


def fences(page):
    """Each block's language and text."""
    return re.findall(r"^```(\w*)\n(.*?)^```", page.read_text(), re.DOTALL | re.MULTILINE)


def blocks(page, *languages):
    return [body for language, body in fences(page) if language in languages]


def shell_lines(*texts):
    """Each line's words."""
    return [words for text in texts for line in text.splitlines() if (words := shlex.split(line, comments=True))]
