"""Adapting a model to a file: what rungs learn, what they keep, and how time becomes sizes."""

import json
import random
import shutil
from pathlib import Path
from types import SimpleNamespace

import pytest
from test_chat import endpoint
from workspaces import write_problems

from branchwise import Problem, Solver
from branchwise.cli.options import workspace_for
from branchwise.cli.solvers import build_solver
from branchwise.data import lessons
from branchwise.errors import InputError
from branchwise.files import fingerprint, read_jsonl
from branchwise.solver.choosing import Showing, cheapest_first, choose
from branchwise.solver.resuming import journalled
from branchwise.stages import rung
from branchwise.stages.rung_training import LEAST_STEPS, plan_lesson
from branchwise.tasks.grading.functions import FunctionGrader
from branchwise.tasks.registry import load_task
from branchwise.training.sft import Imitation
from branchwise.workspace import layout, rungs, timing
from branchwise.workspace.create import recipe_params
from branchwise.workspace.editing import change_params
from branchwise.workspace.params import Params
from branchwise.workspace.timing import Pace, Splits

QUICK = {"temperature": 0.3, "max_tokens": 12}
TRAINING = {"learning_rate": 2e-2, "batch_size": 8, "epochs": 6, "precision": "float32"}


@pytest.fixture
def climb(cli, taught, tmp_path, monkeypatch):
    """Makes a workspace on a model that always answers 19, and returns a way to run its stages."""

    def stages(*names):
        return "".join(cli("stage", *name.split()).out for name in names)

    def climb(answer_of, learn, changes={}, model=taught[0], options=()):  # noqa: B006
        file = write_problems(tmp_path / "in.csv", answer_of, 80)
        cli("init", "w", "--model", model, "--data", file, "--grader", "number", *options)
        monkeypatch.chdir("w")
        afters = ["models/base", *(f"rungs/{name}" for name in learn)]
        ladder = {n: {"after": a, "learn": learn[n]} for n, a in zip(learn, afters, strict=False)}
        own = {"rungs": ladder, "trials": {}, "rollouts.sampling": QUICK, "search": QUICK}
        change_params(Path(), own | {"adapting.training": TRAINING} | changes)
        stages("read train", "prepare", "validate problems", "base")
        return stages

    return climb


def records():
    return rungs.records(Params.load().rungs)


def test_bare_answers_are_learned_kept_reported_and_served(climb):
    examples = [{"question": "What is 30 plus 1?", "solution": "The answer is 19."}]
    searches = {"untouched": {"method": "greedy", "policy": "models/base"}}
    searches["best"] = {"method": "greedy"}
    changes = {"task.examples": examples, "searches": searches, "verifiers": {}, "pools": {}}
    stages = climb(lambda _: 7, {"imitate": "file", "answers": "answers", "more": "more"}, changes)
    stages("rung imitate", "rung answers", "rung more", "sft")
    imitate, answers, more = records().values()
    assert "no worked solutions" in imitate["why"] and imitate["untouched"]["score"] == 0
    assert answers["kept"] and answers["validation"]["score"] == 1
    assert more["why"] == "every validation problem is solved"
    assert Params.load().rungs["answers"].steps > answers["steps"] > 0

    stages("choose untouched", "search untouched", "choose best", "search best")
    said = stages("search imitate", "search answers", "search more", "report")
    assert "greedy decoding with the model of the rung 'answers'. It solves 100.0%" in said
    assert "Always answering '7' solves 100.0%" in said
    metrics = json.loads(layout.METRICS.read_text())
    assert [name for name, run in metrics.items() if run["recommended"]] == ["best"]
    assert metrics["answers/greedy"]["versus"]["accuracy"] == 1 and "more/greedy" not in metrics
    assert metrics["untouched"]["operations"] > metrics["best"]["operations"] > 0
    assert "+100.0 points" in (layout.TABLES / "rungs.md").read_text()

    def solver(search=None):
        return build_solver(workspace_for(None), search=search)

    assert solver().solve("What is 2 plus 40?").solution == "7"
    assert (solver().task.format.shots, solver("untouched").task.format.shots) == (0, 1)
    with pytest.raises(InputError, match="another policy"):
        solver().with_search_of(solver("untouched"))


def test_the_files_answers_get_some_steps_however_short_the_time(climb):
    climb(lambda _: 7, {"answers": "answers"}, {"hours": 1e-6})("rung answers")
    assert records()["answers"]["steps"] == LEAST_STEPS


def test_a_new_adapter_is_validated_with_the_prompt_that_it_learned(climb, monkeypatch):
    examples = [{"question": "What is 30 plus 1?", "solution": "The answer is 19."}]
    stages = climb(lambda n: 7 + (n % 4 == 0), {"answers": "answers"}, {"task.examples": examples})
    shots, solve = {}, rung.solve_resumably

    def noting(solver, problems, path, label):
        shots[path.name] = solver.task.format.shots
        return solve(solver, problems, path, label)

    monkeypatch.setattr(rung, "solve_resumably", noting)
    stages("rung answers")
    assert shots == {"untouched": 1, "answers": 0, "vote": 1, "timing": 0}


def test_a_rung_resumes_and_then_repeats_in_less_time(climb, monkeypatch):
    stages = climb(lambda _: 7, {"answers": "answers"})
    with monkeypatch.context() as patched, pytest.raises(ZeroDivisionError):
        patched.setattr(rung, "judge", lambda *_: 1 / 0)
        stages("rung answers")
    with monkeypatch.context() as patched:
        patched.delattr(Imitation, "run")
        stages("rung answers")
    adapter, sized = fingerprint(rungs.policy_of("answers")), Params.load()
    assert records()["answers"]["kept"] and sized.rollouts.problems

    shutil.rmtree(layout.RUNGS / "answers")
    change_params(Path(), {"hours": 1e-6})
    stages("rung answers")
    assert fingerprint(rungs.policy_of("answers")) == adapter
    assert Params.load().model_copy(update={"hours": 1}) == sized


@pytest.mark.parametrize("loss, goes_on", [(0.001, False), (0.1, True)])
def test_golds_are_learned_again_only_while_they_teach_something(climb, loss, goes_on):
    stages = climb(lambda _: 7, {"answers": "answers", "more": "more"})
    stages("rung answers")
    record = records()["answers"]
    assert record["loss"] > 0
    record["validation"]["score"], record["loss"] = 0.9, loss
    (layout.RUNGS / "answers" / rungs.RECORD).write_text(json.dumps(record))
    stages("rung more")
    assert ("all that the golds can teach" not in records()["more"]["why"]) == goes_on
    assert ("steps" in records()["more"]) == goes_on


@pytest.mark.parametrize(
    ("search_helped", "answers", "learned"),
    [
        (False, [{}], "answers"),
        (False, [{"helped": False}], "answers"),
        (True, [{}], "search"),
        (False, [{"passes": 0.5}] * 2, "search"),
        (False, [{"helped": False}] * 2, "search"),
        (False, [{"helped": False, "harmed": True}], "search"),
        (False, [], "search"),
    ],
)
def test_answers_that_were_cut_short_go_on_once_reasoning_stalls(search_helped, answers, learned):
    usual = {"steps": 9, "kept": False, "helped": True, "harmed": False, "direct": False}
    cut_short = usual | {"learned": "answers", "direct": True, "passes": 0.1}
    earlier = {
        "first": usual | {"kept": True, "validation": {"score": 0.7}},
        "second": usual | {"helped": search_helped},
        **{f"answers{n}": cut_short | own for n, own in enumerate(answers)},
    }
    params = Params.parse(recipe_params("adapt") | {"task": {"name": "custom"}})
    train = [Problem(f"{n}?", str(n)) for n in range(10)]
    lesson = plan_lesson(
        SimpleNamespace(params=params, rung=params.rungs["round2"], earlier=earlier, train=train)
    )
    assert lesson.learned == learned
    if learned == "answers":  # with the problem after the one that it has seen
        assert (lesson.start, lesson.problems[0].gold) == ("answers0", "8")


def test_where_nothing_helps_the_report_says_so(climb):
    choices = {"greedy": {"method": "greedy"}, "vote": {"n": 4, "verifier": "probe"}}
    searches = {"untouched": {"method": "greedy", "policy": "models/base"}}
    searches["best"] = {"method": "sample", "choose": choices}
    rollouts = {"samples": 2, "validation_samples": 4, "sampling": QUICK}
    changes = {"searches": searches, "pools": {}, "rollouts": rollouts}
    stages = climb(lambda n: 100 + n, {"round": "more"}, changes)
    stages("rung round", "sft", "samples", "rollouts", "label", "validate labels", "verifier probe")
    stages("choose untouched", "search untouched", "choose best", "search best", "search round")
    said = stages("report")
    assert "greedy decoding with the untouched model" in said
    assert "No search was clearly better on the 12 validation problems" in said
    assert "No training clearly helped: 'round' was skipped: search found no right" in said
    found = read_jsonl(layout.RUNGS / "round" / rungs.FOUND)
    assert {row["wrong"] for row in found} == {8}


def test_only_a_teachers_right_solutions_are_learned(climb, models, taught, monkeypatch):
    monkeypatch.setattr("branchwise.stages.rung_training.guessing_chances", no_luck)
    mute = {"adapting.search": {"n": 2, "max_tokens": 1}}  # so that the policy solves nothing
    options = ["--teacher", taught[0]]
    stages = climb(lambda n: 19 + n % 2, {"round": "more"}, mute, models()[0], options)
    stages("rung round")
    taught_rows = [r for r in read_jsonl(layout.RUNGS / "round" / rungs.FOUND) if "teacher" in r]
    golds = {row["question"]: row["gold"] for row in read_jsonl(layout.TRAIN)}
    assert len(taught_rows) == len(golds) == Params.load().rungs["round"].taught
    assert {golds[row["question"]] for row in taught_rows if row["solutions"]} == {"19"}
    assert records()["round"]["examples"] == [*golds.values()].count("19")


def test_a_served_teacher_is_asked_and_the_hub_is_not(climb, monkeypatch):
    monkeypatch.setattr("branchwise.models.revisions.hub_revision", pytest.fail)
    monkeypatch.setattr("branchwise.stages.rung_training.guessing_chances", no_luck)
    with endpoint("someone") as (settings, bodies):
        mute = {"adapting.search": {"n": 2, "max_tokens": 1}, "adapting.teacher.max_tokens": 99}
        options = [f"--teacher=x@{settings['urls']}"]
        climb(lambda _: 19, {"round": "more"}, mute, options=options)("rung round")
    assert records()["round"]["examples"] == len(bodies) == len(read_jsonl(layout.TRAIN))


def no_luck(problems):
    return {problem.question: 0.0 for problem in problems}


def test_a_search_ends_with_its_first_success_and_luck_is_not_learned(taught, tmp_path):
    solver = Solver(taught[0], method="sample", n=8, **QUICK)
    problems = [Problem(f"What is 1 plus 1{n}?", gold) for n, gold in enumerate(["19", "19", "3"])]
    chances = no_luck(problems) | {problems[1].question: 0.9}
    easy, lucky, unsolved = lessons.find_solutions(solver, problems, chances, tmp_path, "x", 99)
    assert easy["solutions"] == ["The answer is 19."] and unsolved["sampled"] == 4 * easy["sampled"]
    assert lucky["solutions"] == unsolved["solutions"] == []


def test_time_that_is_left_goes_to_the_unsolved_problems(taught, tmp_path):
    solver = Solver(taught[0], method="sample", n=2, wave=2, keep_draws=str(tmp_path), **QUICK)
    problems = [Problem(f"What is 1 plus 1{n}?", gold) for n, gold in enumerate(["19", "19", "3"])]
    chances = no_luck(problems) | {problems[1].question: 0.6}  # which takes 3 right samples

    def found(name, *limit):
        own = problems, chances, tmp_path / name, "x", lessons.Limit(*limit)
        rows, searches = lessons.find_within(solver, *own)
        return [(bool(row["solutions"]), row["wrong"]) for row in rows], searches

    once, twice = [(True, 0), (False, 0), (False, 2)], [(True, 0), (True, 0), (False, 4)]
    assert found("plain", 99) == found("counted", 99, 3, 9) == (once, 3)
    assert found("doubled", 99, None, 1) == found("repeated", 99, 5, 9) == (twice, 5)
    assert found("until it is in vain", 99, None, 9) == ([*twice[:2], (False, 8)], 6)
    assert found("no time", 1e-9, None, 9)[1] <= 1


def test_a_guesser_is_seldom_learned_from():
    rng, passed = random.Random(0), 0
    for _ in range(1000):
        right = sum(rng.random() < 0.5 for _ in range(8))
        passed += lessons.beyond_luck(right, 8 - right, 0.5)
    assert passed < 200 and lessons.beyond_luck(2, 0, 0.5) and lessons.beyond_luck(1, 11, 0.01)
    assert not lessons.beyond_luck(1, 1, 0.5)


def test_a_gold_is_written_as_the_grader_takes_it():
    task, problems = load_task("custom"), [Problem("Q?", "4"), Problem("No gold?")]
    assert [one.solutions for one in lessons.bare_answers(task, problems)] == [("4",)]
    task.grader = FunctionGrader(lambda gold, solution: f"<answer>{gold}" in solution, "tags")
    assert lessons.bare_answers(task, problems)[0].solutions == ("<answer>4</answer>",)
    task.grader = FunctionGrader(lambda solution: "because" in solution, "reasons")
    assert lessons.bare_answers(task, problems) == []
    assert lessons.golds_are_replies([Problem("Q?", "SELECT name FROM shops;")])
    assert not lessons.golds_are_replies(problems)


def test_after_its_time_no_problem_is_begun_even_by_a_second_attempt(taught, tmp_path):
    solver, problems = Solver(taught[0], **QUICK), [Problem(f"{n}?") for n in range(9)]

    def work(problem, tree):
        yield from solver.search(tree)
        return {}

    assert len(journalled(solver, problems, work, tmp_path, "x", 0)) == 1
    assert len(journalled(solver, problems, work, tmp_path, "x", 1e-6)) == 1
    assert len(journalled(solver, problems, work, tmp_path, "x")) == 9


def test_the_time_is_shared_out_and_a_slow_model_gets_fewer_candidates():
    params, quick, slow = Params.parse(recipe_params("adapt")), Pace(0.05, 0.1), Pace(1, 3)
    held = timing.held_out_sizes(params, quick)["validation"]
    for train in (100, 10000):
        spent, splits = 0, Splits(train, held)
        for name in params.rungs:
            spent += timing.rung_seconds(params, name, spent, quick, splits)
        problems, samples = timing.after_rungs(params, spent, quick, splits).values()
        rollouts = min(problems, train) * quick.seconds([samples])
        assert spent > 1800 and 3400 < spent + rollouts + held * quick.seconds([16, 8, 8]) < 3600
    changes = timing.after_rungs(params, spent, slow, Splits(10000, 40))
    assert [*changes["searches.best.choose"]] == ["greedy", "weighted-4", "weighted-8"]
    assert changes["rollouts.validation_samples"] == 8


def test_time_that_the_rungs_leave_buys_the_probe_more_samples_unless_they_are_set():
    def sizes(spent, **rollouts):
        recipe = recipe_params("adapt")
        params = Params.parse(recipe | {"rollouts": recipe["rollouts"] | rollouts})
        assert timing.rollouts_are_open(params)
        changes = timing.after_rungs(params, spent, Pace(0, 0.1), Splits(1000, 100))
        return changes["rollouts.problems"], changes["rollouts.samples"]

    assert [sizes(spent)[1] for spent in (3000, 2150, 0)] == [6, 10, 16]
    assert sizes(0, samples=3)[1] == 3
    assert [sizes(3000, problems=n) for n in (50, 900)] == [(50, 16), (900, 6)]


def test_a_costlier_search_has_to_be_clearly_better():
    def solving(solved, tokens):
        return Showing.of({str(n): float(n in solved) for n in range(40)}, tokens)

    tried = {"vote": solving(range(3, 24), 800), "greedy": solving(range(20), 100)}
    assert choose(cheapest_first(tried)) == "greedy"
    assert choose(cheapest_first(tried | {"beam": solving(range(26), 900)})) == "beam"


def test_init_takes_hours_a_grader_a_context_and_a_teacher(cli, models, tmp_path):
    Path("sql.py").write_text("def same(gold, answer):\n    return gold == answer\n")
    Path("schema.txt").write_text("\ufeffTABLE a ${b}\r\nTABLE c\r\n")
    arguments = [
        "init",
        "w",
        "--model",
        models()[0],
        "--data",
        write_problems(tmp_path / "a.csv", str),
    ]
    assert "--context none.txt: No such" in cli(*arguments, "--context=none.txt", status=2).err
    assert "hours" in cli(*arguments, "--hours=0", status=2).err
    assert "with rungs" in cli(*arguments, "--hours=2", "--recipe=probe", status=2).err
    assert "did you mean 'number'" in cli(*arguments, "--grader=numbr", status=2).err
    assert not Path("w").exists()
    more = ["--hours=2", "--grader=sql:same", "--context=schema.txt"]
    cli(*arguments, *more, "--teacher=big@http://127.0.0.1:1/v1")
    params = Params.load(Path("w/params.yaml"))
    assert (params.hours, params.task.system) == (2, "TABLE a ${b}\nTABLE c")
    assert params.teaching_search["urls"] == ["http://127.0.0.1:1/v1"] and Path("w/sql.py").exists()
