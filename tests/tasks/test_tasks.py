"""Splits, the Game of 24, and the step format."""

import itertools
import random

import pytest
from tiny import tokenizer

from branchwise import InputError, Problem
from branchwise.tasks import arithmetic
from branchwise.tasks.format import Codec, Ending, Example, StepFormat
from branchwise.tasks.game24 import numbers_of
from branchwise.tasks.registry import TASKS, TaskSettings, load_task
from branchwise.tasks.splits import DataSettings, make_practice, make_splits
from branchwise.training.tokenizer import train_tokenizer

GAME = load_task("game24")


def questions(split):
    return [problem.question for _, problem in split]


def located(*texts):
    return [("here", Problem(text, "1")) for text in texts]


@pytest.fixture(scope="module")
def game_splits():
    return make_splits(GAME, DataSettings(test_size=362, validation_size=100), {}, seed=0)


def test_the_game_has_1362_puzzles_in_disjoint_splits(game_splits):
    sizes = {name: len(split) for name, split in game_splits.items()}
    assert sizes == {"train": 900, "validation": 100, "test": 362}
    puzzles = {question for split in game_splits.values() for question in questions(split)}
    assert len(puzzles) == 1362 and "3 3 8 8" in puzzles and "1 1 1 1" not in puzzles


def test_augmenting_adds_only_puzzles_that_no_split_has():
    game = load_task(TaskSettings(name="game24", options={"cards": 6}))
    given = {"train": located("4 6 13 13"), "validation": located("1 2 3 4")}
    given["test"] = located("6 6 6 6")
    assert questions(make_splits(game, DataSettings(), given, 0)["train"]) == ["4 6 13 13"]
    train = questions(make_splits(game, DataSettings(augment=True), given, 0)["train"])
    dealt = {problem.question for problem in game.generate()}
    assert sorted(train) == sorted(dealt - {"1 2 3 4", "6 6 6 6"} | {"4 6 13 13"})
    assert max(max(numbers_of(question)) for question in dealt) == 6


@pytest.mark.parametrize("options", [{"cards": 0}, {"cards": 1000}, {"largest": 12}])
def test_a_deck_that_cannot_be_played_is_refused(options):
    with pytest.raises(InputError, match="cards goes from"):
        load_task(TaskSettings(name="game24", options=options))


def test_demonstrations_win_and_practice_is_legal_and_never_held_out(game_splits):
    for _, problem in game_splits["train"][:100]:
        assert all(GAME.judge(problem, GAME.grader.extract(one)) for one in problem.solutions)
    practice = make_practice(GAME, game_splits, 3000, seed=0)
    held_out = questions(game_splits["test"] + game_splits["validation"])
    assert not {*questions(practice)} & {*held_out}
    for _, game in practice:
        expression = arithmetic.parse(GAME.grader.extract(game.solutions[0]))
        assert sorted(arithmetic.leaves(expression)) == list(numbers_of(game.question))
        assert arithmetic.evaluate(expression) == int(game.solutions[0].rpartition("=")[2])


def test_splits_follow_the_seed_and_keep_copies_together():
    read = {"train": located(*(f"q {n}" for n in range(20)), *(f"Q  {n}" for n in range(20)))}
    first, again, other = (
        make_splits(load_task("custom"), DataSettings(), read, s) for s in (0, 0, 1)
    )
    assert first == again != other
    assert [len(first[name]) for name in ("train", "validation", "test")] == [28, 4, 8]
    numbers = [{question.split()[1] for question in questions(split)} for split in first.values()]
    assert sum(map(len, numbers)) == 20


def test_cleaning_drops_held_out_and_repeated_training_problems():
    read = {"train": located("a", "b", "B", "c"), "test": located("A"), "validation": located("d")}
    splits = make_splits(load_task("custom"), DataSettings(clean=True), read, 0)
    assert sorted(questions(splits["train"])) == ["b", "c"]


def test_too_few_problems_to_split_is_an_error():
    with pytest.raises(InputError, match="leaves none to train on"):
        make_splits(load_task("custom"), DataSettings(), {"train": located("a", "b")}, 0)
    with pytest.raises(InputError, match="29 more are copies"):
        make_splits(load_task("custom"), DataSettings(), {"train": located(*"a" * 30)}, 0)


@pytest.mark.parametrize("name", TASKS)
def test_few_shot_examples_state_an_answer_that_the_grader_reads(name):
    task = load_task(name)
    for example in task.format.examples:
        assert task.grader.understands(task.grader.stated(example.solution))


@pytest.mark.parametrize("separator", ["\n", "\n\n", " | "])
def test_training_and_search_cut_steps_at_the_same_tokens(separator):
    codec = Codec(StepFormat(separator=separator), tokenizer())
    solution = separator.join(["it is 12.", "plus 7", f"{separator}yes", "The answer is 19."])
    trained = codec.steps(codec.format.split(solution))
    tokens, ends = codec.solution(solution), [0]
    for end in range(1, len(tokens) + 1):
        if codec.ending(tokens[:end], ends[-1]) is not Ending.OPEN:
            ends.append(end)
    assert ends[1:] == [*itertools.accumulate(map(len, trained))]
    assert len(trained) == 4 and codec.text(tuple(tokens)) == solution


def test_a_newline_fused_with_its_neighbours_ends_a_step():
    words = train_tokenizer(["a\n\n\nb"] * 3, 300, None)
    tokens = words.encode("a\n\n")
    assert len(tokens) == 2
    assert Codec(StepFormat(), words).ending(tokens, 0) is Ending.STEP


@pytest.mark.parametrize(
    ("step", "ending"),
    [
        ("#### 19\n", Ending.SOLUTION),
        ("The answer is 19.\n", Ending.SOLUTION),
        ("The answer is 5.\n", Ending.SOLUTION),
        ("#### Step 2\n", Ending.STEP),
        ("The answer is:\n", Ending.STEP),
        ("\n", Ending.OPEN),
    ],
)
def test_a_stated_answer_ends_the_solution(step, ending):
    assert Codec(StepFormat(), tokenizer()).ending(tokenizer().encode(step), 0) is ending


def test_few_shot_prompts_with_and_without_a_chat_template():
    form = StepFormat(
        prompt="Q {question} {x}\n",
        system="S",
        examples=(Example(question="a", solution="b"),),
        shots=1,
    )
    words = train_tokenizer(["abc"], 300, None)
    assert words.decode(Codec(form, words).prompt("c")) == "S\n\nQ a {x}\nb\n\nQ c {x}\n"
    words.chat_template = "{% for m in messages %}[{{ m.role }}]{{ m.content }}{% endfor %}[reply]"
    chat = "[system]S[user]Q a {x}[assistant]b[user]Q c {x}[reply]"
    assert words.decode(Codec(form, words).prompt("c")) == chat


def test_the_word_tokenizer_gives_a_game_back_as_written():
    games = [p.solutions[0] for p in itertools.islice(GAME.practice([], random.Random(0)), 50)]
    codec = Codec(GAME.format, train_tokenizer(games, 300, GAME.word_pattern))
    assert [codec.text(tuple(codec.solution(game))) for game in games] == games


def test_countdown_puzzles_have_numbers_of_their_own_and_solutions_that_are_right():
    task = load_task(TaskSettings(name="countdown", options={"puzzles": 200}))
    puzzles = task.generate()
    assert len({puzzle.question.partition("->")[0] for puzzle in puzzles}) == 200
    for puzzle in puzzles[:40]:
        solutions = task.demonstrations(puzzle)
        assert solutions and all(
            v.correct for v in task.grade([puzzle] * len(solutions), solutions)
        )


def test_countdown_practice_misses_honestly_and_has_no_held_out_numbers():
    task = load_task(TaskSettings(name="countdown", options={"puzzles": 300, "cards": 10}))
    held_out = [puzzle.question for puzzle in task.generate()]
    hands = {question.partition("->")[0] for question in held_out}
    for game in itertools.islice(task.practice(held_out, random.Random(0)), 40):
        hand, _, target = game.question.partition("->")
        *moves, last = game.solutions[0].splitlines()
        sums = [move.split()[0].split("=") for move in moves]
        assert all(eval(asked) == int(result) for asked, result in sums)
        assert eval(last.removeprefix("The nearest is ")) == int(sums[-1][1]) != int(target)
        assert hand not in hands


@pytest.mark.parametrize(
    "answer, right",
    [("3 * 7 + 25 = 46", True), ("25 + 7 * 3", True), ("46", False), ("3 * 7 + 25 + 3 - 3", False)],
)
def test_a_countdown_answer_uses_each_number_once(answer, right):
    task = load_task(TaskSettings(grader="countdown"))
    puzzle = Problem("Use 25, 3 and 7 to make 46.", "46")
    assert task.grade([puzzle], [f"The answer is {answer}"])[0].correct is right
