"""The docs' examples run, and the docs leave out no setting."""

import re

import pytest
from commands import ROOT
from pydantic import BaseModel

import branchwise
from branchwise import Solver
from branchwise.pipeline.workspace import recipes
from branchwise.search.run import METHODS
from branchwise.settings import Settings
from branchwise.tasks.registry import GRADERS, TASKS, load_task

PAGES = {path: path.read_text() for path in [ROOT / "README.md", *ROOT.glob("docs/*.md")]}
EXAMPLES = re.findall(r"```python\n(.*?)```", PAGES[ROOT / "docs/extending.md"], re.DOTALL)


@pytest.fixture
def plugins(tmp_path, monkeypatch):
    (tmp_path / "plugins").mkdir()
    for example in EXAMPLES[1:]:
        (tmp_path / example.partition("\n")[0].removeprefix("# ")).write_text(example)
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)


def test_the_api_example_runs(models, tmp_path, monkeypatch, capsys):
    (tmp_path / "models/verifiers").mkdir(parents=True)
    for name, folder in zip(["policy", "verifiers/value"], models(), strict=True):
        (tmp_path / "models" / name).symlink_to(folder)
    monkeypatch.chdir(tmp_path)
    exec(EXAMPLES[0], {})
    assert capsys.readouterr().out.splitlines()[1:] == ["easy None", "2 None"]


def test_the_task_example_generates_and_grades(plugins):
    task = load_task("plugins.sorting:Sorting")
    problem = task.generate()[-1]
    assert problem.question == "Sort 6, 5, 4."
    assert task.judge(problem, task.grader.extract("The answer is [4, 5, 6]."))
    assert not task.judge(problem, task.grader.extract("The answer is 4, 6, 5."))


def test_the_method_example_continues_the_best_first_step(plugins, models):
    solver = Solver(*models(), method="plugins.opening:best_opening", step_tokens=2, merge="none")
    tree = solver.solve("What is 1 plus 2?", keep_tree=True).tree
    openings = tree["nodes"][1:5]
    best = 1 + openings.index(max(openings, key=lambda node: node["score"]))
    assert tree["expansions"] == [0] and len(tree["solutions"]) == 4
    assert [node["parent"] for node in tree["nodes"]].count(best) == 4


def keys_of(kind: type[BaseModel]):
    yield from kind.model_fields
    for subclass in kind.__subclasses__():
        if subclass.__name__ != "Card":
            yield from keys_of(subclass)


def test_every_name_is_documented():
    quoted = re.findall(r"`([^`\n]+)`", "".join(PAGES.values()))
    documented = {word for text in quoted for word in re.findall(r"[\w-]+", text)}
    names = {*keys_of(Settings), *METHODS, *TASKS, *GRADERS, *recipes(), *branchwise.__all__}
    assert names - documented == set()


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for file, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", PAGES[page]):
        target = (page.parent / file if file else page).read_text()
        headings = re.findall(r"^#+ (.*)", target.lower(), re.MULTILINE)
        assert not anchor or anchor in [heading.replace(" ", "-") for heading in headings]
