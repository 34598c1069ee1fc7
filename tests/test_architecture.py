"""The fence round the public API, and the direction of imports."""

import ast
import inspect
import subprocess
import sys
from pathlib import Path

import pytest

import toolrt

PACKAGE = Path(toolrt.__file__).parent
REFERENCE = (Path(__file__).parents[1] / "docs/api.md").read_text(encoding="utf-8")

# A part of the core may import only from the rows above its own.
LAYERS = [
    {"_errors", "_extras", "_log", "_names", "_request"},
    {"_call"},
    {"_results"},
    {"_schedule"},
    {"_run"},
    {"_arguments"},
    {"_define"},
    {"_catalog", "_settings"},
    {"_delivery"},
    {"_engine"},
    {"coordination"},
    {"_remote"},
    {"_admission"},
    {"_session"},
    {"_control_tools"},
    {"__init__"},
]
RANK = {part: rank for rank, layer in enumerate(LAYERS) for part in layer}


def run_time_nodes(node):
    for child in ast.iter_child_nodes(node):
        if not (isinstance(child, ast.If) and ast.unparse(child.test) == "TYPE_CHECKING"):
            yield child
            yield from run_time_nodes(child)


def imports():
    """Give (file, its part, imported module) for every import that runs."""
    for path in sorted(PACKAGE.rglob("*.py")):
        file = path.relative_to(PACKAGE)
        part = file.parts[0].removesuffix(".py")
        for node in run_time_nodes(ast.parse(path.read_text(encoding="utf-8"))):
            if isinstance(node, ast.Import):
                yield from ((file, part, alias.name) for alias in node.names)
            elif isinstance(node, ast.ImportFrom):
                assert node.level == 0, f"{file} has a relative import"
                yield from ((file, part, f"{node.module}.{alias.name}") for alias in node.names)


def own_imports():
    for file, part, module in imports():
        if module.startswith("toolrt.") and (target := module.split(".")[1]) != part:
            yield file, part, target


def test_the_core_imports_only_from_the_layers_above():
    backwards = [
        (str(file), target)
        for file, part, target in own_imports()
        if part in RANK and RANK.get(target, len(LAYERS)) >= RANK[part]
    ]
    assert backwards == []


def test_every_private_part_has_a_layer():
    parts = {path.stem for path in PACKAGE.glob("_*")} - {"__main__", "__pycache__"}
    assert parts - RANK.keys() == set()


def test_integrations_use_only_the_public_api():
    private = [
        (str(file), target)
        for file, part, target in own_imports()
        if part not in RANK and target.startswith("_") and target not in ("_extras", "_log")
    ]
    assert private == []


def test_the_scheduler_knows_no_event_loop():
    used = {module.split(".")[0] for _, part, module in imports() if part == "_schedule"}
    assert used.isdisjoint({"asyncio", "anyio", "time", "threading"})


def test_the_export_list_is_all_that_is_public():
    public = {n for n, v in vars(toolrt).items() if n[0] != "_" and not inspect.ismodule(v)}
    assert public | {"control_tools"} == set(toolrt.__all__)


@pytest.mark.parametrize(
    "package", ["", "providers", "testing", "mcp", "redis", "coordination", "otel", "bridges"]
)
def test_the_reference_has_every_export(package):
    module = __import__(f"toolrt.{package}".rstrip("."), fromlist=["__all__"])
    for name in module.__all__:
        assert getattr(module, name) is not None
        assert f"`{name}" in REFERENCE or f" {name}(" in REFERENCE, name


@pytest.mark.parametrize("cls", [toolrt.Runtime, toolrt.RunContext, toolrt.CallHandle])
def test_the_reference_has_every_member(cls):
    members = [name for name in dir(cls) if name[0] != "_"]
    assert [m for m in members if f"`{m}" not in REFERENCE and f" {m}(" not in REFERENCE] == []


def test_importing_loads_nothing_that_is_not_yet_needed():
    program = "import sys, toolrt; toolrt.tool(lambda: 1, name='t'); print(*sys.modules)"
    loaded = subprocess.check_output([sys.executable, "-c", program], text=True).split()
    lazy = {"structlog", "jsonschema_rs", "docstring_parser", "toolrt.providers", "hypothesis"}
    assert lazy.isdisjoint(loaded)


def test_the_package_is_marked_as_typed():
    assert (PACKAGE / "py.typed").exists()
