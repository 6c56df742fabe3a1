"""Hatchling's hook: wheels and sdists carry the built page."""

from __future__ import annotations

import runpy
from pathlib import Path
from typing import Any

from hatchling.builders.hooks.plugin.interface import BuildHookInterface


class PageHook(BuildHookInterface):  # type: ignore[type-arg]
    def dependencies(self) -> list[str]:
        page = self._page()
        return [page["NODE_FALLBACK"]] if page["is_stale"]() and not page["has_node"]() else []

    def initialize(self, version: str, build_data: dict[str, Any]) -> None:
        self._page()["build"]()

    def _page(self) -> dict[str, Any]:
        return runpy.run_path(str(Path(self.root) / "scripts" / "build_page.py"))
