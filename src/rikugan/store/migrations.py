"""Older investigations, brought to the present format as they are read."""

from __future__ import annotations

from typing import Any

_DEFAULTS_OF_VERSION_1 = {
    "patch": {"site": "z"},
    "knockout": {"over": "key"},
    "reweight": {"over": "key"},
    "temperature": {"over": "head"},
    "visual_steering": {"strengths": [0.0, 0.02, 0.05, 0.1]},
}
"""Where Probe's defaults differed from the library's."""


def migrated(manifest: dict[str, Any]) -> dict[str, Any]:
    if manifest["format_version"] == 1:
        for entry in manifest["page"].get("probe", {}).get("entries", []):
            request = entry["request"]
            if defaults := _DEFAULTS_OF_VERSION_1.get(request["method"]):
                request["options"] = defaults | request.get("options", {})
        manifest = manifest | {"format_version": 2, "recipes": [], "results": [], "jobs": [], "images": []}
    return manifest
