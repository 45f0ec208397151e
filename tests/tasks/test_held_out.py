"""Held-out problems stay held out, and intervals know which problems are variants of one."""

import random

import numpy as np
import pytest

from branchwise import InputError, Problem
from branchwise.reports.statistics import accuracy_interval, paired_interval, wilson_interval
from branchwise.tasks.patterns import groups_of, pattern
from branchwise.tasks.registry import TaskSettings, load_task
from branchwise.tasks.splits import DataSettings, make_splits

WORDS = ["red", "green", "blue", "old", "new", "tall", "flat", "soft", "dry", "warm", "loud"]
KINDS = [f"How many {a} {b} {c} things" for a in WORDS for b in WORDS for c in WORDS[:3]]


def located(questions, gold="1"):
    return [(f"row {n}", Problem(question, gold)) for n, question in enumerate(questions, 1)]


def split(files, examples=None, **data):
    shots = examples and [{"question": one, "solution": "1"} for one in examples]
    splits = make_splits(load_task(TaskSettings(examples=shots)), DataSettings(**data), files, 0)
    return {name: [problem.question for _, problem in own] for name, own in splits.items()}


def test_near_duplicates_stay_in_one_split_by_default():
    questions = [
        f"{kind} has {name} in {n} boxes?"
        for kind in KINDS[:30]
        for n, name in enumerate(["Ann", "Bo"])
    ]
    train, test, validation = (
        {*map(pattern, own)} for own in split({"train": located(questions)}).values()
    )
    assert (len(train), len(test), len(validation)) == (21, 6, 3)
    assert len(train | test | validation) == 30


def test_a_pattern_that_all_share_is_the_tasks_wording():
    files = {"train": located(f"What is the sum of the numbers {n} and 7?" for n in range(50))}
    assert [*map(len, split(files).values())] == [35, 10, 5]
    with pytest.raises(InputError, match=r"data\.group"):
        split(files, group="pattern")


@pytest.mark.parametrize("other", ["train", "validation"])
def test_a_variant_in_another_named_file_stops_the_run_or_is_dropped(other):
    files = {"train": located(KINDS[:20]), "validation": located(KINDS[20:25])}
    files[other] += located(["Show the price for product id 7."])
    files["test"] = located(["Show the price for product id 2."])
    with pytest.raises(InputError, match=rf"row 1 \({other}\) is a variant of row 1 \(test\)"):
        split(files)
    assert [*map(len, split(files, clean=True).values())] == [20, 5, 1]
    assert "Show the price for product id 7." in split(files, group="question")[other]


def test_the_prompts_examples_stay_in_training_however_the_file_grows():
    first = split({"train": located(KINDS[:200])})
    examples = first["train"][-3:]
    assert split({"train": located(KINDS[:200])}, examples) == first
    for size in range(201, 240):
        assert {*examples} <= {*split({"train": located(KINDS[:size])}, examples)["train"]}
    with pytest.raises(InputError, match="among the prompt's worked examples"):
        split({"train": located(KINDS[:20]), "test": located(KINDS[20:30])}, [KINDS[25]])


def test_a_gold_that_cannot_be_read_stops_the_run_or_is_dropped():
    files = {"train": located(KINDS[:20]) + located(["Which city?"], "Paris")}
    with pytest.raises(InputError, match="cannot read the answer 'Paris'"):
        split(files)
    assert sum(map(len, split(files, clean=True).values())) == 20


def test_groups_follow_patterns_and_the_files_own_word():
    questions = [f"{KINDS[0]} has Al?", "Other?", f"{KINDS[0]} has Bo?", "Third?", "Fourth?"]
    assert groups_of(questions, ["", "", "x", "x", ""]) == [0, 1, 0, 0, 4]


def test_copies_of_a_problem_do_not_narrow_an_interval():
    rng = random.Random(0)
    new, old = ([rng.random() < 0.6 for _ in range(100)] for _ in range(2))
    groups = np.repeat(range(100), 8).tolist()
    assert accuracy_interval(new, range(100)) == wilson_interval(np.mean(new), 100)
    assert accuracy_interval(np.repeat(new, 8), groups) == pytest.approx(accuracy_interval(new))
    copied = paired_interval(np.repeat(new, 8), np.repeat(old, 8), groups)
    assert copied == pytest.approx(paired_interval(new, old))


@pytest.mark.parametrize("seed", range(5))
def test_a_held_out_split_has_its_share_of_the_problems_however_they_are_grouped(seed):
    things = ("apples", "pears", "plums", "figs", "nuts", "beans")
    asked = [f"A shop has {n} {thing} and sells two of them" for thing in things for n in range(8)]
    asked += [f"What is {n}?" for n in range(12)]
    read = {"train": [(question, Problem(question, "1")) for question in asked]}
    sizes = DataSettings(test_size=0.2, validation_size=0.1)
    splits = make_splits(load_task("custom"), sizes, read, seed)
    assert 12 <= len(splits["test"]) < 20 and 6 <= len(splits["validation"]) < 14


def test_sums_of_any_length_in_one_wording_are_different_problems():
    sums = [" + ".join([str(n)] * (2 + n % 3)) for n in range(60)]
    questions = [f"Work out the following sum, and state it: {one} =" for one in sums]
    assert len({*groups_of(questions)}) == 60
