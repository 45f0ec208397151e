"""Data that grows: problems keep their splits, and feedback from use joins only the training."""

import random

import pytest
from test_held_out import KINDS, located

from branchwise import InputError, Problem
from branchwise.files import write_jsonl
from branchwise.tasks.cells import Columns
from branchwise.tasks.feedback import Feedback, lessons_of, read_feedback
from branchwise.tasks.ledger import Ledger
from branchwise.tasks.registry import TaskSettings, load_task
from branchwise.tasks.splits import DataSettings, make_splits

TASK = load_task("custom")


def drawn(questions, ledger, **data):
    splits = make_splits(TASK, DataSettings(**data), {"train": located(questions)}, 0, ledger)
    return {name: [problem.question for _, problem in own] for name, own in splits.items()}


def homes(splits):
    return {question: name for name, own in splits.items() for question in own}


@pytest.mark.parametrize("seed", range(5))
def test_no_problem_moves_whatever_is_added_removed_or_reordered(seed, tmp_path):
    rng, file, known = random.Random(seed), tmp_path / "splits.json", {}
    pool = [f"{kind} has {name}?" for kind in KINDS[:150] for name in ("Ann", "Bo")]
    for size in (60, 120, 90, 200, 300):
        ledger = Ledger.load(file, "a")
        now = homes(drawn(rng.sample(pool, size), ledger))
        ledger.save(file, "a")
        for question, split in now.items():
            assert known.setdefault(question.partition(" has ")[0], split) == split
    assert 50 <= [*now.values()].count("test") <= 80
    assert Ledger.load(file, "other settings").split_of(Problem(pool[0])) is None


def test_old_problems_stay_first_so_that_a_limit_keeps_the_same_ones():
    first = drawn(KINDS[:100], ledger := Ledger())
    assert first == drawn(KINDS[:100], None) == drawn(KINDS[:100][::-1], ledger)
    grown = drawn(KINDS[:110][::-1], ledger)
    assert all(grown[name][: len(own)] == own for name, own in first.items())
    assert [*map(len, grown.values())] == [77, 22, 11]


def test_a_tasks_wording_stays_that_when_other_questions_outnumber_it():
    sums = [f"What is the sum of the numbers {n} and 7?" for n in range(50)]
    first = homes(drawn(sums, ledger := Ledger()))
    assert first.items() <= homes(drawn(sums + KINDS[:200], ledger)).items()


def test_a_split_that_has_lost_all_its_problems_is_an_error():
    first = drawn(KINDS[:30], ledger := Ledger())
    with pytest.raises(InputError, match="no test problem is left"):
        drawn(first["train"] + first["validation"], ledger)


def test_feedback_joins_its_group_and_never_the_test():
    ledger, read = Ledger(), {"train": located(f"{kind} has Ann?" for kind in KINDS[:30])}
    splits = make_splits(TASK, DataSettings(), read, 0, ledger)
    trained, tested, validated = (own[0][1].question for own in splits.values())
    feedback = [
        Feedback(tested, "Be brief.", "It is 1.", True, None),
        Feedback(tested.replace("Ann", "Bo"), "", "It is 2.", False, "3"),
        Feedback(validated.replace("Ann", "Bo"), "", "It is 2.", False, "3"),
        Feedback(trained, "", "It is 5.", False, "4"),
        Feedback(trained.replace("Ann", "Bo"), "", "The answer is 6.", True, None),
        Feedback("Wrong?", "Be brief.", "It is 7.", False, None),
        Feedback("Odd?", "", "", None, "no number"),
    ]
    problems, verdicts = lessons_of(feedback, TASK, splits, ledger, None)
    golds = {name: [problem.gold for _, problem in own] for name, own in problems.items()}
    assert golds == {"train": ["6"], "validation": ["3"]}
    assert [row["label"] for row in verdicts] == [False, True, False]
    assert verdicts[-1]["question"] == "Be brief.\n\nWrong?"


def test_feedback_keeps_its_split_when_it_is_added_to_the_file():
    splits = make_splits(
        TASK, DataSettings(), {"train": located(KINDS[:30])}, 0, ledger := Ledger()
    )
    feedback = [Feedback(question, "", "x", False, "1") for question in KINDS[30:130]]
    problems, _ = lessons_of(feedback, TASK, splits, ledger, None)
    given = {problem.question: name for name, own in problems.items() for _, problem in own}
    assert 10 <= len(problems["validation"]) <= 30 and len(given) == 100
    assert given.items() <= homes(drawn(KINDS[:130], ledger)).items()


def test_verdicts_are_read_as_people_write_them(tmp_path):
    file = tmp_path / "a.csv"
    file.write_text("Review\n\nQuestion;Response;Verdict\na;x;Yes\nb;y;WRONG\n;;\nc;z;\n")
    found = [(one.question, one.correct) for one in read_feedback(file, TASK, Columns())]
    assert found == [("a", True), ("b", False)]
    file.write_text("question,response,correct\na,x,maybe\n")
    with pytest.raises(InputError, match="'correct' is 'maybe'"):
        [*read_feedback(file, TASK, Columns())]


def test_a_models_answers_count_as_right_only_if_asked(tmp_path):
    row = {"question": "a", "solution": "It is 2.", "answer": "2", "status": "ok", "correct": None}
    write_jsonl(file := tmp_path / "solved.jsonl", [row, row | {"messages": [{}]}])
    assert [*read_feedback(file, TASK, Columns())] == []
    assert [one.gold for one in read_feedback(file, TASK, Columns(), True)] == ["2"]


def test_a_reward_function_that_needs_other_columns_gets_no_problem_from_use(monkeypatch):
    monkeypatch.setitem(globals(), "same", lambda answer, database: True)
    task = load_task(TaskSettings(grader=f"{__name__}:same"))
    feedback = [Feedback("New?", "Be brief.", "x", False, "y")]
    problems, verdicts = lessons_of(feedback, task, {"train": located(["new?"])}, Ledger(), None)
    assert not any(problems.values()) and len(verdicts) == 1
