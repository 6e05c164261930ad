"""The examples and the manual's Python run as they are written. Each holds its own assertions."""

import re
import runpy
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
SNIPPET = re.compile(r"^```python\n(.*?)^```", re.MULTILINE | re.DOTALL)


def text_of(page):
    return page.read_text(encoding="utf-8")


@pytest.fixture(autouse=True)
def elsewhere(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.mark.parametrize("example", sorted(ROOT.glob("examples/*.py")), ids=lambda path: path.name)
def test_an_example_runs(example, capsys):
    runpy.run_path(str(example), run_name="__main__")
    assert capsys.readouterr().out


@pytest.mark.parametrize(
    "page", [page for page in PAGES if SNIPPET.search(text_of(page))], ids=lambda path: path.name
)
def test_a_pages_snippets_run_in_turn(page):
    """A snippet that cannot run alone, since it needs a model or several processes, is fenced as text."""
    text, names = text_of(page), {"__name__": "__main__"}
    for snippet in SNIPPET.finditer(text):
        lines_above = "\n" * text.count(
            "\n", 0, snippet.start(1)
        )  # so that a traceback names the page's line
        exec(compile(lines_above + snippet[1], str(page), "exec"), names)
