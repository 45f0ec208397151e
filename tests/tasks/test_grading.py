import re
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import pytest
from hypothesis import given
from hypothesis import strategies as st

from branchwise import Problem
from branchwise.tasks.grading import numbers
from branchwise.tasks.grading.numbers import respell, value
from branchwise.tasks.registry import GRADERS, TaskSettings, load_task


def verdict(grader, gold, solution):
    task = load_task(TaskSettings(grader=grader))
    return task.grade([Problem("?", gold)], [solution])[0].correct


@pytest.mark.parametrize(
    ("gold", "solution"),
    [
        ("18", "9 * 2 = 18\n#### 18"),
        ("18", "She sells 9 eggs.\nA: 18"),
        ("18", "So the answer is $18.00."),
        ("18", "**Final Answer:** 18 dollars a day"),
        ("18", "With 9 eggs left, she makes **$18** in 1 day."),
        ("18", "That is $\\boxed{18 \\text{ dollars}}$"),
        ("18", "The answer is 9 * 2 = 18."),
        ("18", "The answer is eighteen."),
        ("18", "#### Step 1\n9 eggs.\n#### Step 2\nShe makes 18"),
        ("18", "The answer is 16. Wait, I forgot two. The answer is 18."),
        ("18", "\\boxed{16}\nActually that was a slip; the answer is 18."),
        ("18", "#### 18\n\nQuestion: What is 2 + 2?\n#### 4"),
        ("18", "The answer is 18. That took 3 steps."),
        ("18", "The answer is 18.\nTo check the answer: 18 / 2 = 9"),
        ("1,250,000", "The answer is 1250000"),
        ("1250000", "The answer is \\$1{,}250{,}000"),
        ("1250000", "The answer is 1.25 million."),
        ("-5", "The answer is −$5."),
        ("0.25", "The answer is 1/4 of a cup."),
        ("3/2", "The answer is 1 1/2"),
        ("1/3", "The answer is 0.333333"),
        ("40", "The answer is 40%."),
        ("007", "#### 7"),
        ("1e3", "#### 1,000"),
        ("None", "There is not enough information to say."),
    ],
)
def test_a_number_is_found_however_the_solution_ends(gold, solution):
    assert verdict("number", gold, solution)


@pytest.mark.parametrize(
    ("gold", "solution"),
    [
        ("18", ""),
        ("18", "She has 18 eggs.\n#### 180"),
        ("18", "The answer is -18."),
        ("18", "The answer is 18.5"),
        ("18", "The answer is 18 or 19."),
        ("18", "The answer is 18 + 2"),
        ("18", "The answer is 18. No, wait: the answer is 20."),
        ("4", "#### 18\n\nQuestion: What is 2 + 2?\n#### 4"),
        ("1/3", "The answer is 0.33"),
        ("0", "The answer is 1/0"),
        ("None", "#### 0"),
    ],
)
def test_a_wrong_or_hedged_number_is_wrong(gold, solution):
    assert verdict("number", gold, solution) is False


@pytest.mark.parametrize(
    ("gold", "solution", "right"),
    [
        ("\\frac{1}{2}", "so $\\boxed{0.5}$", True),
        ("\\frac{1}{2}", "so $\\boxed{\\dfrac12}$", True),
        ("2", "It is $\\boxed 2$.", True),
        ("2\\sqrt{5}", "The answer is $\\sqrt{20}$.", True),
        ("\\sqrt[3]{7}", "\\boxed{\\sqrt[3]7}", True),
        ("x^2+2x+1", "\\boxed{(x+1)^2}", True),
        ("90^\\circ", "\\boxed{90}", True),
        ("\\text{(C)}", "\\boxed{C}", True),
        ("4.5e33", "\\boxed{4.5 \\times 10^{33}}", True),
        ("-2, 7", "They are $\\boxed{7}$ and $\\boxed{-2}$.", True),
        ("6", "It is $\\boxed{6}$. Another way to get the answer is $2 + 2 + 2$, as before.", True),
        ("6", "It is $\\boxed{6}$. We check our answer: $6 \\cdot 7 = 42$.", True),
        ("(1, 2)", "\\boxed{(2, 1)}", False),
        ("[0, 1)", "\\boxed{[0, 1]}", False),
        ("\\pi", "\\boxed{3.14}", False),
        ("1e-9", "\\boxed{\\frac{2}{10^{9}}}", False),
        ("3", "\\boxed{3} was a guess; \\boxed{4}", False),
        ("3", "\\boxed{3", True),  # the last number, as in any solution without a marker
    ],
)
def test_latex_answers(gold, solution, right):
    assert verdict("math", gold, solution) is right


@pytest.mark.parametrize(
    ("grader", "gold", "solution", "right"),
    [
        ("choice", "B", "The answer is (B) because of A.", True),
        ("choice", "b", "**Answer:** option B", True),
        ("choice", "A", "The answer is a puzzle.", False),
        ("choice", "A", "The answer is A or B.", False),
        ("truth", "false", "Pip is not furry.\nThe answer is False.", True),
        ("truth", "true", "The answer is not true.", False),
        ("text", "New York", 'The answer is "new  york".', True),
        ("text", "007", "The answer is 7", False),
    ],
)
def test_letters_truth_values_and_text(grader, gold, solution, right):
    assert verdict(grader, gold, solution) is right


@pytest.mark.parametrize(
    ("solution", "right"),
    [
        ("The answer is 8 / (3 - 8 / 3) = 24", True),  # 23.999… in floating point
        ("Answer: 24 = 8 ÷ (3 − 8 ÷ 3)", True),
        ("\\boxed{\\frac{8}{3 - \\frac{8}{3}}}", True),
        ("The answer is 8 * 3 = 24", False),
        ("The answer is 8 * 3 * (8 / 8) = 24", False),
        ("The answer is 8 + 8 + 3 + 3 = 24", False),
        ("The answer is 8 * 8 / (3 - 3) = 24", False),
        ("The answer is 8 ** 8 ** 3 ** 3 = 24", False),
        ("The answer is 24", False),
    ],
)
def test_a_game_of_24_answer_uses_each_number_once_and_is_exact(solution, right):
    task = load_task("game24")
    assert task.judge(task.problem(Problem("3 8 3 8")), task.grader.extract(solution)) is right


@pytest.mark.parametrize(
    ("grader", "gold", "solution", "right"),
    [
        ("number", "9", "<think>The answer is 8? No.</think>\nIt is **9**.", True),
        ("number", "9", "The answer is 8.\nQuestion: again\n</think>\nSo 9.", True),
        ("number", "9", "<think>\nSo the answer is 9", False),
        ("number", "9", "<answer>\n9\n</answer> after 2 tries", True),
        ("number", "9", '{"answer": 9, "steps": 2}', True),
        ("math", "\\frac{1}{2}", '{"answer": "\\\\frac{1}{2}"}', True),
        ("math", "\\frac{1}{2}", "<answer>$\\boxed{0.5}$</answer>", True),
        ("text", "Lima", "<answer>Lima</answer>", True),
        ("choice", "B", "From \\boxed{V = IR} we see it.\nAnswer: B", True),
        ("choice", "D", "So the right choice is (D).", True),
        ("choice", "I", "The answer is I since it is even.", True),
        ("choice", "C", "La respuesta es C.", True),
        ("choice", "C", "所以答案是Ｃ。", True),
        ("choice", "B", "정답은 B입니다.", True),
        ("number", "2.25", "Die Antwort ist 2,25 Liter in 3 Tagen.", True),
        ("number", "1200.5", "Respuesta: 1.200,5", True),
        ("number", "1200000", "Réponse : 1 200 000", True),
        ("number", "-7", "答えは-7です。", True),
        ("number", "120000", "答案是12万。", True),
        ("number", "4", "Jibu: 4\nSwali: Je, 2 + 3?\nJibu: 5", True),
        ("number", "1", "The answer is 1,2,3", False),
        ("number", "8 cm^3", "It holds 8 cm^3.", True),
        ("number", "8 cm^3", "The answer is 8 cubic centimetres.", True),
        ("number", "8 cm^3", "The answer is 8 cm².", False),
        ("number", "2 hours", "The answer is 2 h.", True),
        ("number", "2 hours", "The answer is 2 minutes.", False),
        ("number", "2", "The answer is 2 minutes.", True),
        ("math", "4\\text{ km}", "\\boxed{4\\text{ cm}}", False),
        ("number", "5 m", "The answer is 5 m, reached in 5 seconds.", True),
        ("math", "2s", "\\boxed{2s} with 2 m", True),
        ("math", "2,3", "\\boxed{2.3}", False),
        ("number", "18", "#### 18\nThe best choice is to buy 2.", True),
        ("choice", "B", "The answer is B = 4", True),
        ("truth", "No", "The answer is false.", True),
        ("truth", "false", "Answer: No, it is odd.", True),
    ],
)
def test_thinking_tags_languages_and_units(grader, gold, solution, right):
    assert verdict(grader, gold, solution) is right


def test_game_of_24_votes_by_expression_and_not_by_value():
    equivalent = load_task("game24").grader.equivalent
    assert equivalent("(1 + 2 + 3) * 4", "4 * (3 + (2 + 1))")
    assert not equivalent("(1 + 2 + 3) * 4", "1 * 2 * 3 * 4")


@pytest.mark.parametrize("grader", GRADERS)
def test_model_text_is_never_run(grader, tmp_path):
    code = f"__import__('pathlib').Path('{tmp_path}/ran').touch()"
    for solution in (f"The answer is {code}", f"\\boxed{{{code}}}", f"${code}$"):
        assert not verdict(grader, "1", solution)
    assert not (tmp_path / "ran").exists()


def test_a_tower_of_powers_is_given_up_on_from_any_thread():
    solutions = ["\\boxed{9^{9^{9^{9}}}}", "\\boxed{\\sqrt{4}}"]
    with ThreadPoolExecutor(1) as threads:
        verdicts = threads.map(lambda solution: verdict("math", "2", solution), solutions)
    assert list(verdicts) == [None, True]


PIECES = ["####", "\\boxed{", "}", "The answer is", "A:", "**", "$", "1", ",", ".", "/", "0", "-"]


@pytest.mark.parametrize("grader", ["number", "text", "choice", "truth"])
@given(st.lists(st.sampled_from([*PIECES, " ", "\n", "e", "٣", "(", "\\frac"])).map("".join))
def test_any_text_gets_a_verdict(grader, solution):
    assert verdict(grader, {"choice": "A", "truth": "yes"}.get(grader, "1"), solution) in (
        True,
        False,
    )


@given(st.lists(st.from_regex(r"-?[0-9]{1,4}(\.[0-9]{1,7})?\.?", fullmatch=True), min_size=2))
def test_the_shortcut_for_plain_numbers_agrees_with_the_long_way(texts):
    def judged():
        grader = numbers.NumberGrader()
        read = [grader.read(text, boxed) for text in texts for boxed in (False, True)]
        return read, [grader.equivalent(one, other) for one in texts for other in [*texts, *read]]

    short = judged()
    with mock.patch.object(numbers, "_PLAIN", re.compile("(?!)")):
        assert judged() == short


@given(st.text("0123456789", min_size=1, max_size=19))
def test_plain_digits_read_as_they_do_by_the_general_rules(digits):
    assert (respell(digits), value(digits)) == (respell(f" {digits}"), value(f" {digits}"))
