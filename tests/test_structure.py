"""The shape of the source: small folders, one class to a name, and methods that don't know the facade."""

import ast
from collections import Counter, defaultdict
from pathlib import Path

ROOT = Path(__file__).parents[1]
PACKAGE, PAGE = ROOT / "src" / "rikugan", ROOT / "web" / "src"
MODULES = {file: ast.parse(file.read_text("utf-8")) for file in PACKAGE.rglob("*.py")}


def test_no_folder_has_more_than_15_modules():
    scripts = [file for file in PAGE.rglob("*") if file.suffix in (".ts", ".tsx") and ".test." not in file.name]
    counts = Counter(file.parent for file in (*MODULES, *scripts))
    assert {PACKAGE / "core", PAGE / "api"} <= set(counts)
    assert {str(folder.relative_to(ROOT)): count for folder, count in counts.items() if count > 15} == {}


def test_no_two_public_classes_share_a_name():
    homes = defaultdict(list)
    for file, module in MODULES.items():
        for node in module.body:
            if isinstance(node, ast.ClassDef) and not node.name.startswith("_"):
                homes[node.name].append(str(file.relative_to(PACKAGE)))
    assert "Prober" in homes
    assert {name: files for name, files in homes.items() if len(files) > 1} == {}


def imports_of(module):
    """Those for type checkers too, which import-linter passes over."""
    for node in ast.walk(module):
        if isinstance(node, ast.Import):
            yield from (each.name for each in node.names)
        elif isinstance(node, ast.ImportFrom):
            yield from (f"{node.module}.{each.name}" for each in node.names)


def test_no_method_imports_the_facade():
    found = {
        (file.relative_to(PACKAGE).as_posix(), name)
        for file, module in MODULES.items()
        if file.is_relative_to(PACKAGE / "methods")
        for name in imports_of(module)
    }
    assert ("methods/steering.py", "rikugan.engine.runner.Runner") in found
    assert [(file, name) for file, name in found if name.endswith(".Prober") or name.startswith("rikugan.api")] == []
