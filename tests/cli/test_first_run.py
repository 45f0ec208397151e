"""From one file and one model name: `init --model --data`, the trial, and the probe's pipeline."""

import io
import json
import re
import shutil
from pathlib import Path
from types import SimpleNamespace

import pytest
from commands import ROOT, get, run, running, stale, until
from llamacpp import free_port
from workspaces import write_problems

from branchwise import InputError, Problem, Solver
from branchwise.cli import watching
from branchwise.cli.options import workspace_for
from branchwise.cli.solvers import build_solver
from branchwise.models.cards import PolicyCard
from branchwise.stages.trial import run_trial
from branchwise.tables import rows_of
from branchwise.tasks.patterns import pattern
from branchwise.tasks.prompts import own_examples, prompts_for
from branchwise.tasks.registry import likeliest_grader, load_task
from branchwise.tasks.splits import DataSettings, make_splits
from branchwise.tasks.store import load_problems
from branchwise.workspace import layout
from branchwise.workspace.create import recipe_params
from branchwise.workspace.editing import change_params
from branchwise.workspace.params import Params
from branchwise.workspace.solving import replay_stored


@pytest.mark.parametrize(
    ("golds", "grader"),
    [
        (["12", "$1,200", "3/4", "-2.5", "7 apples"], "number"),
        (["A", "(c)", "D."], "choice"),
        (["True", "false"], "truth"),
        (["12", "\\frac{\\pi}{2}", "x^2", "(1, 2)"], "math"),
        (["2x", "3y", "7"], "math"),
        (["Paris", "Lima", "1984"], "text"),
        (["yes", "No"], "truth"),
    ],
)
def test_the_grader_is_told_from_the_answers(golds, grader):
    assert likeliest_grader(golds) == grader


def test_a_files_own_solutions_become_a_prompt():
    grader, worked = load_task("custom").grader, [Problem("Q?", "4", solutions=("2 + 2 = 4",))]
    (example,) = prompts_for("number", grader, worked)["own examples"].examples
    assert example.solution == "2 + 2 = 4\nThe answer is 4."
    assert "own examples" not in prompts_for("number", grader, [Problem("Q?", "4")])
    assert [*prompts_for("choice", grader, [Problem("Q?", "B")])] == ["instruction", "own examples"]


def test_twins_stay_on_one_side_of_a_split():
    things = ["pens", "cups", "hats", "figs", "keys", "maps", "bags", "nuts", "eggs", "toys"]
    questions = [
        f"{name} has {n} {thing} and loses 2 . How many does {pronoun} have now?"
        for thing in things
        for n, name, pronoun in ((5, "Ann", "she"), (7.5, "Bo", "he"), (9, "Cy", "he"))
    ]
    read = {"train": [("file", Problem(question, "1")) for question in questions]}
    for per_group, size in ((None, 3), (1, 1)):
        data = DataSettings(group="pattern", per_group=per_group)
        splits = make_splits(load_task("custom"), data, read, 0)
        kinds = [{p.question.split()[3] for _, p in own} for own in splits.values()]
        assert sum(map(len, kinds)) == len(things) and len(splits["test"]) == 2 * size
    assert pattern("What is 1 plus 2?") != pattern("What is 3 plus 4?")  # too little is left


@pytest.fixture
def trial(taught, tmp_path):
    """The taught policy answers 19 to the prompt that it was taught with."""

    def trial(answer_of, task, recipe="probe", model=taught[0], **sampling):
        settings = recipe_params(recipe) | {"base": {"model": str(model)}, "task": task}
        settings["data"]["files"]["train"] = str(write_problems(tmp_path / "in.csv", answer_of))
        settings["rollouts"]["sampling"] = {"temperature": 0.1, "max_tokens": 16} | sampling
        params = Params.parse(settings)
        return run_trial(params, params.trials["first"])

    return trial


TAUGHT = {"prompt": load_task("custom").format.prompt}


def test_the_trial_keeps_what_the_user_set_and_measures_it(trial, capsys):
    changes, figures = trial(lambda n: 19 + n % 2, TAUGHT)
    assert changes == {"task.grader": "number"}
    assert 0.3 < figures["prompts"]["as set"]["pass_rate"] < 0.7 and figures["seconds"] > 0
    assert re.search(r"\d+% of the samples are right.*take about", capsys.readouterr().err)


def test_the_trial_picks_the_prompt_with_most_right_answers(trial, monkeypatch):
    taught = load_task("custom").format
    useless = taught.model_copy(update={"prompt": "{question}" + " no" * 300})  # it does not fit
    offered = {"first": useless, "second": taught, "third": useless}
    monkeypatch.setattr("branchwise.stages.trial.prompts_for", lambda *_: offered)
    changes, figures = trial(lambda n: 19 + n % 2, {})
    assert figures["chosen"] == "second" and changes["task.prompt"] == taught.prompt


def test_the_trial_asks_a_trained_model_as_it_was_trained(trial, taught, tmp_path, monkeypatch):
    monkeypatch.setattr("branchwise.stages.trial.prompts_for", lambda *_: {})
    model = shutil.copytree(taught[0], tmp_path / "model")
    PolicyCard(task=TAUGHT | {"chat": False}, identity="taught").save(model)
    changes, figures = trial(lambda n: 19 + n % 2, {}, "adapt", model)
    assert figures["prompts"]["as trained"]["pass_rate"] > 0.3 and "adapting.prompt" not in changes
    assert changes["task.prompt"] == TAUGHT["prompt"] and changes["task.chat"] is False


@pytest.mark.parametrize(
    ("gold", "sampling", "advice"),
    [
        (19, {}, "Use harder problems"),
        (20, {}, "the model answered '19', and the gold is '20'"),
        (19, {"max_tokens": 2}, "raise max_tokens"),
    ],
)
def test_a_hopeless_trial_stops_with_advice(trial, gold, sampling, advice):
    with pytest.raises(InputError, match=advice):
        trial(lambda _: gold, TAUGHT, **sampling)


def test_a_failed_trial_shows_samples(trial, capsys):
    with pytest.raises(InputError):
        trial(lambda _: 20, TAUGHT)
    assert "sample: 'The answer is 19.'\n      gold: '20'" in capsys.readouterr().err


def test_with_rungs_a_hopeless_trial_goes_on_and_sizes_the_run(trial):
    changes, _ = trial(lambda _: 20, TAUGHT, "adapt")
    assert changes["data.limit.test"] >= changes["data.limit.validation"] > 40


def test_init_takes_a_model_and_a_file(cli, models, tmp_path):
    (tmp_path / "Quiz.TSV").write_text("Aufgabe\tLösung\nQ?\t1\n")
    arguments = ["init", "w", "--model", models()[0], "--data", "Quiz.TSV"]
    assert "Quiz.TSV" in cli(*arguments, status=2).err
    assert "--column answer=NAME" in cli(*arguments, "--column=question=Aufgabe", status=2).err
    assert "no such folder" in cli("init", "w", "--model", "./a/b", status=2).err
    assert not (tmp_path / "w").exists()
    printed = cli(*arguments, "--column=question=Aufgabe", "--column=answer=Lösung").out
    assert printed.split("Next:")[1].split() == ["cd", "w", "branchwise", "run"]
    params = Params.load(tmp_path / "w/params.yaml")
    assert (params.base.model, params.data.columns.answer) == (str(models()[0]), "Lösung")
    assert (tmp_path / "w" / params.data.files["train"]).read_text().endswith("Q?\t1\n")
    assert params.trials and params.recommends_probe


def test_the_time_left_stands_still_while_the_test_is_sampled(monkeypatch):
    stages, told = ["rollouts", "pool@test", "label"], []
    clock = SimpleNamespace(now=0, monotonic=lambda: clock.now)
    monkeypatch.setattr(watching, "time", clock)
    monkeypatch.setattr(watching, "notice", told.append)
    watcher = watching.Watcher(stages, 3600, io.StringIO())
    for stage in stages:
        watcher.read(f"Running stage '{stage}':")
        clock.now += 600
    watcher.finish()
    assert [re.findall(r"(\d+) min left", line) for line in told] == [["50"], [], ["40"]]


@pytest.mark.slow
def test_the_tutorial_goes_from_a_file_to_a_served_search(models, tmp_path, monkeypatch):
    """With a tiny model in place of its own. Installing is tested with the smoke recipe."""
    text = (ROOT / "docs/tutorial.md").read_text().replace("8000", str(port := free_port()))
    text = text.replace("HuggingFaceTB/SmolLM2-360M-Instruct", str(models()[0]))
    _, check, whole, report, solve, serve, ask = re.findall(r"```sh\n(.*?)```", text, re.DOTALL)

    def shell(commands, cwd):
        return run("bash", "-ec", commands, cwd=cwd).stdout

    write_problems(tmp_path / "problems.csv", lambda n: n % 3 + 1, 60)
    assert "60 problems" in shell(check, tmp_path)
    own = Path(shell(whole.replace("wise run", "wise init") + "pwd", tmp_path).splitlines()[-1])
    short = {"max_tokens": 24, "dtype": "float32"}  # the tiny model's context is small
    rungs = {name: Params.load(own / "params.yaml").rungs[name] for name in ("imitate", "round1")}
    fewer = {"rungs": {name: rung.model_dump(exclude_unset=True) for name, rung in rungs.items()}}
    change_params(own, {"rollouts.sampling": short, "search": short} | fewer)
    told = run("bash", "-ec", whole, cwd=tmp_path)
    assert told.stdout.startswith("- ") and told.stdout.count("What limits 'best' now") == 1
    assert re.search(
        r"^rung round1 +\d+:\d\d  \d+/\d+, up to \d+ min left +rung", told.stderr, re.M
    )
    assert len((told.stdout + told.stderr).splitlines()) < 40 and "git add" not in told.stderr
    assert "Running stage 'report'" in (own / ".progress/run.log").read_text()
    assert "What limits 'best' now" in shell(report, own) and "nswer" in shell(solve, own)
    with running("bash", "-c", serve, cwd=own):
        until(lambda: get(f"http://127.0.0.1:{port}/health"))
        assert json.loads(shell(ask, own))["search"]["tokens"]["sampled"] > 0
    assert not stale(own)
    assert Params.load(own / "params.yaml").task.grader == "number"

    metrics = json.loads((own / "reports/metrics.json").read_text())
    for name in ("majority", "weighted"):
        assert metrics[name]["replayed_tokens"] == metrics[name]["tokens"] > 0
        assert metrics[name]["policy_forward"] == metrics[name]["verifier_forward"] == 0
    choices = metrics["best"]["choices"]
    assert choices[metrics["best"]["chosen"]]["score"] >= choices["greedy"]["score"]
    assert metrics["best"]["recommended"] and metrics["untouched"]["policy"] == "models/base"
    assert "# Accuracy by number of samples, on test" in (own / "reports/results.md").read_text()

    # `solve` follows the choice.
    choice = own / "reports/choices/best.json"
    choice.write_text(json.dumps(json.loads(choice.read_text()) | {"chosen": "warm-8"}))
    monkeypatch.chdir(own)
    solver = build_solver(workspace_for(None))
    assert solver.settings.temperature == 1 and solver.solve("What is 1 plus 2?").candidates

    # A round's policy gets a probe of its own, and so does a head on it.
    distil = {"steps": 2, "learning_rate": 1e-2}
    changes = {"rounds.r1": {"after": "."}, "heads.unsure": {"verifier": "probe"}}
    collect = {"search": {"method": "sample", "n": 4, "max_tokens": 24}}
    change_params(own, changes | {"iteration.distil": distil, "iteration.collect": collect})
    for stage in ("verifier unsure", "collect r1", "distil r1", "reverify r1", "search r1"):
        script, entry = stage.split()
        run("python", f"stages/{script}.py", entry, cwd=own)
    assert (own / "reports/rounds/r1/runs/search/summary.json").exists()

    # A control replays the rollouts, and trains on wrong samples too, for as long as it is told.
    params = Params.load()
    solver = Solver("models/policy", method="sample", n=2, **params.rollouts.sampling)
    train = load_problems(layout.TRAIN)
    live = solver.solve_many(train)
    solver = solver.with_store(solver.models.store_in(own / "as-in-a-clone"))
    replay_stored(solver, params, "train")
    for replay, result in zip(solver.solve_many(train), live, strict=True):
        assert replay.candidates == result.candidates and replay.replayed == result.tokens.sampled
    sampling = params.rollouts.sampling
    control = {"method": "unfiltered", "tokens": 200 * len(train), "steps": 3, "sampling": sampling}
    change_params(own, {"baselines.control": control, "iteration.distil.favour_hard": True})
    run("python", "stages/baseline.py", "control", cwd=own)
    trained = json.loads((own / "reports/baselines/control/training.json").read_text())
    solved = {row["question"] for row in rows_of(layout.LABELS) if row["label"]}
    assert trained["curve"][-1]["step"] == 3
    assert trained["found_solutions"] > trained["found_problems"]
    assert trained["found_problems"] > len(solved & {problem.question for problem in train})


@pytest.mark.parametrize(
    ("golds", "shown"),
    [("abcdaabbaa", "cdba"), ("abcdefghh", "fgh"), ("aaaaaaa", "aaa"), ("ab", "")],
)
def test_the_prompts_examples_show_each_of_a_few_labels(golds, shown):
    train = [Problem(f"Question {number}", gold) for number, gold in enumerate(golds)]
    assert "".join(problem.gold for problem in own_examples(train)) == shown
