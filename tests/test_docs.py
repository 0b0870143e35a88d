"""The manual's examples run, and its links lead somewhere."""

import os
import re
import sys
import textwrap
import types
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
FENCE = re.compile(r"^ *```(?P<language>\S*)\n(?P<code>.*?)^ *```$", re.MULTILINE | re.DOTALL)


def examples(page):
    """Each `python` block, compiled so that a traceback gives its line in the page."""
    text = page.read_text(encoding="utf-8")
    for block in FENCE.finditer(text):
        if block["language"] == "python":
            padding = "\n" * text.count("\n", 0, block.start("code"))
            yield compile(padding + textwrap.dedent(block["code"]), os.fspath(page), "exec")


def prose(page):
    return FENCE.sub("", page.read_text(encoding="utf-8"))


def anchors(page):
    headings = re.findall(r"^#+ (.*)", prose(page), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def broken_links(page):
    for link in re.findall(r"\]\(([^)\s]+)[^)]*\)", re.sub(r"`[^`\n]*`", "", prose(page))):
        if re.match(r"[a-z]+:", link):
            continue
        path, _, anchor = link.partition("#")
        target = page.parent / path if path else page
        if not target.exists() or (anchor and target.suffix == ".md" and anchor not in anchors(target)):
            yield link


def run_examples(page, monkeypatch):
    module = types.ModuleType("example")  # registered, since dataclasses and pickle look their module up
    monkeypatch.setitem(sys.modules, module.__name__, module)
    for code in examples(page):
        exec(code, vars(module))


@pytest.mark.parametrize(
    "page", [p for p in PAGES if "```python" in p.read_text("utf-8")], ids=lambda p: p.name
)
def test_examples_run(page, tmp_path, monkeypatch):
    assert list(examples(page)), "a fence is not closed"
    monkeypatch.chdir(tmp_path)
    run_examples(page, monkeypatch)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_resolve(page):
    assert list(broken_links(page)) == []


def test_a_faulty_page_is_caught(tmp_path, monkeypatch):
    page = tmp_path / "page.md"
    page.write_text(
        "# The `top`, here\n[a](#the-top-here) [b](page.md#gone) ![c](gone.png) `f[i](x)`\n"
        "```python\nx = 1\n```\n```py\nx = 2\n```\n- item\n  ```python\n  1 / (x - 1)\n  ```\n"
    )
    assert list(broken_links(page)) == ["page.md#gone", "gone.png"]
    with pytest.raises(ZeroDivisionError):
        run_examples(page, monkeypatch)
