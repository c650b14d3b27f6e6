"""The docs' code runs, their links resolve, and the reference is complete."""

import ast
import doctest
import importlib.metadata
import inspect
import re

import pytest
from helpers import ROOT, python

import patchq
import patchq.nnunet

PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted((ROOT / "docs").glob("*.md"))]


@pytest.mark.slow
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


@pytest.mark.slow
def test_the_readmes_code_runs_as_a_script_under_forkserver(tmp_path):
    (tmp_path / "data_samples").symlink_to(ROOT / "data_samples")
    block = "".join(re.findall(r"```python\n(.*?)```", (ROOT / "README.md").read_text("utf-8"), re.DOTALL))
    default = "import multiprocessing\nmultiprocessing.set_start_method('forkserver', force=True)\n"
    (tmp_path / "script.py").write_text(f"{default}{block}    print(len(batch['location']), 'patches')\n")
    assert re.fullmatch(r"\d patches", python("script.py", cwd=tmp_path).splitlines()[-1])


PUBLIC = {
    **{name: getattr(patchq, name) for name in patchq.__all__ if name != "testing"},
    **{name: getattr(patchq.testing, name) for name in patchq.testing.__all__},
    "Augment": patchq.nnunet.Augment,
    "Predictor": patchq.nnunet.Predictor,
    **{name: getattr(patchq.nnunet.Preprocess, name) for name in ("fit", "from_plans")},
}


@pytest.mark.parametrize("thing", PUBLIC.values(), ids=PUBLIC)
def test_help_has_every_argument_and_an_example_that_runs(thing, monkeypatch):
    monkeypatch.chdir(ROOT)
    if thing in (patchq.Plan, patchq.Report, patchq.Stats):  # Users are given these, and never make one.
        assert "Attributes:" in thing.__doc__
    elif not (isinstance(thing, type) and issubclass(thing, Exception)):
        described = re.findall(r"^    \**(\w+):", inspect.getdoc(thing), re.MULTILINE)
        assert [name for name in inspect.signature(thing).parameters if name not in described] == []
        assert "Args:" in thing.__doc__ and "Raises:" in thing.__doc__
    names = vars(inspect.getmodule(thing))
    example = doctest.DocTestParser().get_doctest(thing.__doc__, dict(names), thing.__name__, None, None)
    result = doctest.DocTestRunner().run(example)
    assert result.attempted and not result.failed


def test_every_class_states_its_job():
    trees = {path: ast.parse(path.read_text("utf-8")) for path in (ROOT / "patchq").rglob("*.py")}
    classes = [
        (path.name, node) for path, tree in trees.items() for node in tree.body if isinstance(node, ast.ClassDef)
    ]
    assert classes and [(file, node.name) for file, node in classes if not ast.get_docstring(node)] == []


def test_the_version_is_the_installed_one():
    assert patchq.__version__ == importlib.metadata.version("patchq")


def anchors(page):
    headings = re.findall(r"^#+ (.*)", page.read_text("utf-8"), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings}


def test_links_lead_to_a_file_and_a_heading():
    links = [(page, *link) for page in PAGES for link in re.findall(r"\]\(([^)#]*)#?([^)]*)", page.read_text("utf-8"))]
    targets = [(page.parent / file if file else page, anchor) for page, file, anchor in links]
    assert targets and [(to, at) for to, at in targets if not to.exists() or (at and at not in anchors(to))] == []


def test_the_architecture_page_has_each_folder_and_names_only_what_exists():
    page, package = (ROOT / "docs/architecture.md").read_text("utf-8"), ROOT / "patchq"
    paths = set(re.findall(r"`((?:\w+/)+(?:\w+\.py)?)`", page.partition("## Working on it")[0]))
    assert {f"{file.parent.name}/" for file in package.glob("*/__init__.py")} <= paths
    assert [path for path in paths if not (package / path).exists()] == []
    code = "".join(file.read_text("utf-8") for file in package.rglob("*.py"))
    picture = re.findall(r"\b[A-Z]\w+", page.split("```")[1])
    assert len(picture) > 8 and [name for name in picture if not re.search(rf"class {name}\b", code)] == []


def test_the_reference_has_every_public_name():
    members = [name for name in vars(patchq.Queue) if not name.startswith("_")]
    names = [
        *patchq.__all__,
        *patchq.testing.__all__,
        *patchq.nnunet.__all__,
        *members,
        *inspect.signature(patchq.Queue).parameters,
    ]
    reference = (ROOT / "docs/api.md").read_text("utf-8")
    assert [name for name in names if not re.search(rf"`{name}[`(]", reference)] == []
