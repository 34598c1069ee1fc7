"""Runs every Python block of the manual, and follows its links."""

import asyncio
import inspect
import re
import subprocess
import sys
import types
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
NEED_FRAMEWORKS = {"frameworks.md", "livekit.md", "pipecat.md"}
NEED_FILES = {"processes.md"}  # A worker process has to be able to import their tools.


def blocks(page):
    """Each block's code, padded so that a traceback gives the page's line numbers."""
    text = page.read_text(encoding="utf-8")
    for match in re.finditer(r"^```python\n(.*?)^```", text, re.DOTALL | re.MULTILINE):
        yield "\n" * text.count("\n", 0, match.start(1)) + match[1]


def example(page):
    marks = [pytest.mark.frameworks] if page.name in NEED_FRAMEWORKS else []
    return pytest.param(page, id=page.name, marks=marks)


@pytest.mark.parametrize("page", [example(page) for page in PAGES if any(blocks(page))])
def test_examples_run(page, monkeypatch, tmp_path):
    if page.name in NEED_FILES:
        for block in blocks(page):
            (script := tmp_path / "example.py").write_text(block, encoding="utf-8")
            subprocess.run([sys.executable, "-W", "error", script], check=True)
        return
    monkeypatch.chdir(tmp_path)
    lines = page.read_text(encoding="utf-8").splitlines()
    module = None
    for block in blocks(page):
        # A block runs as a file of its own, unless the sentences before it say otherwise.
        start = len(block) - len(block.lstrip("\n"))
        continues = page.name == "tutorial.md" or "continues" in " ".join(lines[start - 5 : start])
        if module is None or not continues:
            module = types.ModuleType("page")
            monkeypatch.setitem(sys.modules, module.__name__, module)
        known = set(vars(module))
        exec(compile(block, str(page), "exec"), vars(module))
        for name in [name for name in vars(module) if name.startswith("test_")]:
            if name not in known and inspect.iscoroutine(outcome := getattr(module, name)()):
                asyncio.run(outcome)


def test_the_tutorial_is_its_file_and_prints_what_it_shows(tmp_path):
    page, script = ROOT / "docs/tutorial.md", ROOT / "docs/examples/tutorial.py"
    *parts, _ = (block.lstrip("\n") for block in blocks(page))
    assert script.read_text(encoding="utf-8").endswith("\n\n".join(parts))
    shown = re.findall(r"^\$ python tutorial.py (\w+)\n([^$`]*)", page.read_text("utf-8"), re.M)
    assert len(shown) == 6
    for scene, output in shown:
        done = subprocess.run([sys.executable, script, scene], cwd=tmp_path, capture_output=True)
        assert done.returncode == (scene == "crash"), done.stderr
        assert re.fullmatch(re.escape(output).replace(r"\.\.\.", ".*"), done.stdout.decode())


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_and_named_tests_exist(page):
    text = page.read_text(encoding="utf-8")
    for path, anchor in re.findall(r"\]\((?!http)([^)#\s]*)#?([^)\s]*)\)", text):
        target = page.parent / path if path else page
        assert target.exists(), path
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text(encoding="utf-8"), re.MULTILINE)
            assert anchor in {re.sub(r"[^\w -]", "", h).lower().replace(" ", "-") for h in headings}
    for path, test in re.findall(r"`(tests/[\w/.]+)(?:::(\w+))?`", text):
        assert (ROOT / path).exists(), path
        assert not test or f"def {test}(" in (ROOT / path).read_text(encoding="utf-8")


def test_the_readme_lists_every_page():
    readme = PAGES[0].read_text(encoding="utf-8")
    assert [page.name for page in PAGES[1:] if f"(docs/{page.name})" not in readme] == []
