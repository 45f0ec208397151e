"""The docs' examples run, and the docs leave out no setting."""

import json
import re
import shlex
import shutil

import command_reference
import pytest
import reference
import result_tables
from commands import ROOT, get, run, running, until
from llamacpp import free_port
from pydantic import BaseModel
from typer.main import get_command

import branchwise
from branchwise import Solver
from branchwise.cli.main import app
from branchwise.search.declaration import METHODS
from branchwise.settings import Settings
from branchwise.tasks.format import StepFormat
from branchwise.tasks.registry import GRADERS, TASKS, load_task
from branchwise.verifiers.probe import Probe
from branchwise.workspace.create import init, recipes

PAGES = {path: path.read_text() for path in [*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")]}
EXAMPLES = re.findall(r"```python\n(.*?)```", PAGES[ROOT / "docs/extending.md"], re.DOTALL)
BLOCKS = re.findall(r"```sh\n(.*?)```", "".join(PAGES.values()).replace("\\\n", ""), re.DOTALL)
COMMANDS = [
    *dict.fromkeys(re.findall(r"(?<![\w-])branchwise ([^&;#\n]*[^&;#\s])", "".join(BLOCKS)))
]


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


def test_the_other_plugins_work(plugins, models, tmp_path):
    parts = {"aggregate": "plugins.parts:brief", "backend": "plugins.parts:Echo"}
    solver = Solver("any", "function:plugins.parts:has_sum", method="sample", n=2, **parts)
    assert ((result := solver.solve("1 + 1 = 2")).answer, result.score) == ("2", 1)
    opening = Solver(*models(), method="plugins.opening:best_opening", rests=2, step_tokens=2)
    assert len(opening.solve("What is 1 plus 2?").candidates) == 2
    with pytest.raises(branchwise.InputError, match="needs a verifier"):
        Solver(models()[0], method="plugins.opening:best_opening")

    init(workspace := tmp_path / "workspace", "smoke", {"plugins": {"greeting": "Hello"}})
    shutil.copytree("plugins", workspace / "plugins", dirs_exist_ok=True)
    command = ["branchwise", "stage", "plugins.parts:greet"]
    run("dvc", "stage", "add", "-n", "greet", "-o", "greeting.txt", *command, cwd=workspace)
    run("dvc", "repro", "greet", cwd=workspace)
    assert (workspace / "greeting.txt").read_text() == "Hello"


def keys_of(kind: type[BaseModel]):
    yield from kind.model_fields
    for subclass in kind.__subclasses__():
        if subclass.__name__ != "Card":
            yield from keys_of(subclass)


def test_every_name_is_documented():
    quoted = re.findall(r"`([^`\n]+)`", "".join(PAGES.values()))
    documented = {word for text in quoted for word in [text, *re.findall(r"[\w-]+", text)]}
    names = {*keys_of(Settings), *METHODS, *TASKS, *GRADERS, *recipes(), *branchwise.__all__}
    assert names - documented == set()


def test_the_generated_pages_are_current():
    assert PAGES[ROOT / "docs/settings.md"] == reference.page(), "run `make docs`"
    assert PAGES[ROOT / "docs/commands.md"] == command_reference.page(), "run `make docs`"
    assert PAGES[ROOT / "docs/results.md"] == result_tables.page(), "run `make docs`"


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for file, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", PAGES[page]):
        target = (page.parent / file).resolve() if file else page
        assert target.is_file()
        headings = re.findall(r"^#+ (.*)", PAGES.get(target, "").lower(), re.MULTILINE)
        assert not anchor or anchor in [
            re.sub(r"[^\w-]", "", h.replace(" ", "-")) for h in headings
        ]


@pytest.mark.parametrize("command", COMMANDS)
def test_every_command_in_the_manual_parses(command):
    name, *arguments = shlex.split(command)
    assert get_command(app).commands[name].make_context(name, arguments)


def test_the_commands_on_a_workspace_run(smoke, plugins, cli, tmp_path):
    shutil.copytree(smoke, tmp_path, symlinks=True, dirs_exist_ok=True)
    own = ("solve", "report", "view", "compare", "tune")
    commands = [one for one in COMMANDS if one.startswith(own) and "--policy" not in one]
    commands = [one for one in commands if "--bundle" not in one]  # the test of the week runs those
    # The tutorial's question is for its own workspace, where another test asks it.
    commands = [one for one in commands if "apples" not in one]
    assert {one.split()[0] for one in commands} == {*own}
    for command in commands:
        # The gate passes nothing on six problems.
        assert cli(*shlex.split(command), status=int(command.startswith("compare"))).out


def test_the_serving_example_runs(smoke):
    (example,) = re.findall(r"```python\n(.*?)```", PAGES[ROOT / "docs/serving.md"], re.DOTALL)
    with running("branchwise", "serve", "--port", port := free_port(), cwd=smoke):
        until(lambda: get(f"http://127.0.0.1:{port}/health"))
        printed = run("python", "-c", example.replace("8000", str(port))).stdout
    assert 0 < int(printed.split()[-1]) <= 800


def test_the_shipped_probe_opens_and_the_readme_has_its_figures():
    card = Probe.load(ROOT / "examples/mawps-probe").card
    assert card.search["n"] == 8 and StepFormat.of(card.task) == load_task("mawps").format
    metrics = json.loads((ROOT / "examples/results/mawps.json").read_text())
    for run_name in ("greedy", "majority-8", "best"):
        assert f"{metrics[run_name]['accuracy']:.1%}" in PAGES[ROOT / "README.md"]


def test_the_readme_has_what_ending_the_thinking_saves():
    metrics = json.loads((ROOT / "examples/results/thinking.json").read_text())
    saved = 1 - metrics["agreement"]["tokens"] / metrics["full"]["tokens"]
    assert f"{saved:.0%} fewer tokens" in PAGES[ROOT / "README.md"]


@pytest.mark.parametrize("task", ["sql", "prontoqa", "chain-sum", "leg-counting", "mawps"])
def test_the_readme_has_the_default_runs_figures(task):
    metrics = json.loads((ROOT / f"examples/results/own-{task}.json").read_text())
    before, after = (metrics[name]["accuracy"] for name in ("untouched", "best"))
    assert f"| {before:.1%} | {after:.1%} |" in PAGES[ROOT / "README.md"]
