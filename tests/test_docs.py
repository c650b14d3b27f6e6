"""The docs' code runs, their links resolve, and the reference is complete."""

import doctest
import inspect
import re

import pytest
from helpers import ROOT

import patchq

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


@pytest.mark.parametrize(
    "page", [page for page in PAGES if "```python" in page.read_text("utf-8")], ids=lambda p: p.name
)
def test_a_pages_code_blocks_run_in_order(page, tmp_path, monkeypatch):
    (tmp_path / "data_samples").symlink_to(ROOT / "data_samples")
    monkeypatch.chdir(tmp_path)
    names = {"__name__": "__main__"}
    for block in re.findall(r"```python\n(.*?)```", page.read_text("utf-8"), re.DOTALL):
        exec(compile(block, page.name, "exec"), names)
    assert any(name in names for name in patchq.__all__)


@pytest.mark.parametrize("module", [patchq.queue, patchq.plan.shards])
def test_docstring_examples_run(module):
    result = doctest.testmod(module)
    assert result.attempted and not result.failed


def test_links_resolve():
    links = [(page, link) for page in PAGES for link in re.findall(r"\]\(([^)#]+)", page.read_text("utf-8"))]
    assert links and [link for page, link in links if not (page.parent / link).exists()] == []


def test_the_reference_has_every_public_name():
    members = [name for name in vars(patchq.Queue) if not name.startswith("_")]
    names = [*patchq.__all__, *patchq.testing.__all__, *members, *inspect.signature(patchq.Queue).parameters]
    reference = (ROOT / "docs/api.md").read_text("utf-8")
    assert [name for name in names if not re.search(rf"`{name}[`(]", reference)] == []
