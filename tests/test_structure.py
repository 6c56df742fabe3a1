"""The shape of the source: small folders, one class to a name, and methods that don't know the facade."""

import ast
import re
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


def test_only_the_planner_says_how_much_is_done_at_once():
    budget = re.compile(r"AT_ONCE|(TOKENS|CELLS|ROWS)_(PER|ON|IN)_|_PER_(PASS|BATCH)|SHARD_(TOKENS|CELLS)")
    found = defaultdict(list)
    for file, module in MODULES.items():
        for node in ast.walk(module):
            named = isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store) and budget.search(node.id)
            divides = isinstance(node, ast.BinOp) and isinstance(node.op, ast.FloorDiv)
            if named or (divides and "free_memory(" in ast.unparse(node.left)):
                found[file.relative_to(PACKAGE).as_posix()].append(node.lineno)
    assert set(found) == {"core/memory.py", "engine/planning.py"}, found
