"""Replies and files as models and other tools really write them."""

import base64
import json
import pickle
import zlib

import pytest
from commands import program, rows

from branchwise import InputError, Problem
from branchwise.files import read_jsonl, write_jsonl
from branchwise.tasks.cells import Columns
from branchwise.tasks.reading import read_problems
from branchwise.tasks.registry import TaskSettings, load_task

VERDICTS = {
    "choice": [
        ("B, E", "Answer: E and B", True),
        ("BE", "The answer is B, E.", True),
        ("A C D", "Answer: A, C, and D", True),
        ("A, C", "The answer is (A) 2 and (C) 3.", True),
        ("A, C", "\\boxed{\\text{A, C}}", True),
        ("A、D", "答案：DA", True),
        ("A, C", "Options A and C are correct.", True),
        ("A, C", "Answer: A", False),
        ("A, C", "Answer: A or C", False),
        ("D", "Answer: D & E", False),
        ("D", "Answer: CD", False),
        ("D", "Answer: D, I think.", True),
        ("D", "Answer: D, as B is too small.", True),
        ("D", "Answer: D. A cube has six faces.", True),
        ("D", "Answer: (D), not (B).", True),
        ("D", "I would pick option D over option A.", True),
        ("D", "Option A is wrong, and option D is correct.\nIt has six faces.", True),
        ("D", "It must be option D, not option B.", True),
        ("D", "Option D fits, whereas option B is too small.", True),
        ("D", "Option D is not right.", False),
        ("D", "My Answer：D", True),
        ("D", "The answer is (D) Both (A) and (B).", True),
        ("C", "The answer is C) I only", True),
        ("B", "Answer: B, C and D are wrong.", True),
        ("C", "If A is correct, then x = 3.\nThat leaves (C).", True),
        ("B", "B. The defendant is not liable", True),
        ("A, C", '{"answer": ["A", "C"]}', True),
        ("C", "\\boxed{A} and \\boxed{C}", False),
        ("(R)", "So the answer is (R).", True),
        ("P", "Answer: P", True),
        ("P", "Answer: Q", False),
    ],
    "truth": [
        ("no", "The answer is no since the claim that he lies is true.", True),
        ("yes", "**Answer:** *Yes* - it is false that she lies.", True),
        ("False", "No. That would be true only on Sundays.", True),
        ("no", "No.\nWhat Bo says is true.", True),
        ("yes", "So, yes: the opposite is false.", True),
        ("true", "Answer: No one disputes that it is true.", True),
        ("false", "Yes, let us go step by step.\nSo it is false.", True),
        ("no", "Is it true? No.", True),
        ("yes", "The answer is yes or no.", False),
    ],
    "number": [
        ("2", "\\boxed{\\sqrt{2}}", False),
        ("4", "\\boxed{\\frac{\\pi}{4}}", False),
        ("5", "The answer is 5π.", False),
        ("5", "The answer is $5\\sqrt{3}$ cm.", False),
        ("3", "So the side is 2√3.", False),
        ("7", "\\boxed{7x}", False),
        ("3", "The answer is $3 + \\sqrt{2}$.", False),
        ("314", "The answer is 314 square cm, taking π ≈ 3.14.", True),
        ("5", "\\boxed{5\\,\\mathrm{m\\,s^{-1}}}", True),
        ("6", "\\boxed{6!}", False),
        ("6.28", "\\boxed{2\\pi \\approx 6.28}", True),
        ("7", "\\boxed{7\\text{ m}^2}", True),
        ("7", "The answer is 7 pies.", True),
        ("7", "The answer is 7, since \\sqrt{49} is whole.", True),
        ("0.5", "\\boxed{\\frac{1}{2}}", True),
        ("12 (square feet)", "The answer is 12.", True),
        ("12 [cm]", "The answer is 12 cm.", True),
        ("12 (cm)", "The answer is 12 kg.", False),
    ],
    "math": [
        ("x \\le -2 \\text{ or } x \\ge 5", "\\boxed{(-\\infty, -2] \\cup [5, \\infty)}", True),
        ("(-\\infty, 0) \\cup (4, \\infty)", "The answer is $x > 4$ or $x < 0$.", True),
        ("(0, 4]", "\\boxed{\\{t \\in \\mathbb{R} : 0 < t \\leq 4\\}}", True),
        ("(0, 4]", "\\boxed{\\{t \\mid 0 < t < 4\\}}", False),
        ("[2, \\infty)", "\\boxed{\\left\\{x \\mid x \\geq 2\\right\\}}", True),
        ("(1, 2]", "\\boxed{x > 1 \\text{ and } x \\le 2}", True),
        ("(1, 2)", "\\boxed{x > 1 \\text{ and } y < 2}", False),
        ("\\varnothing", "\\boxed{\\{\\}}", True),
        ("\\emptyset", "\\boxed{0}", False),
        ("(-\\infty, \\infty)", "\\boxed{\\mathbb{R}}", True),
        ("x<1 \\text{ or } x>3", "\\boxed{x<1 \\text{ or } x>4}", False),
    ],
}


@pytest.mark.parametrize(
    ("grader", "gold", "reply", "right"),
    [(grader, *case) for grader, cases in VERDICTS.items() for case in cases],
)
def test_a_reply_is_graded_by_what_it_says(grader, gold, reply, right):
    task = load_task(TaskSettings(grader=grader))
    assert task.grade([Problem("?", gold)], [reply])[0].correct is right


@pytest.fixture
def read(tmp_path):
    def read(content, grader, name="in.jsonl", **columns):
        lines = content if isinstance(content, str) else "\n".join(map(json.dumps, content))
        (tmp_path / name).write_text(lines)
        task = load_task(TaskSettings(grader=grader))
        return [problem for _, problem in read_problems(tmp_path / name, task, Columns(**columns))]

    return read


@pytest.fixture
def passes(read):
    program("bwrap")

    def passes(row, *replies):
        (problem,) = read([row], "code")
        verdicts = load_task(TaskSettings(grader="code")).grade([problem] * len(replies), replies)
        return [verdict.correct for verdict in verdicts]

    return passes


RIGHT, WRONG = "def twice(n):\n    return 2 * n", "def twice(n):\n    return n"
TWICE = {"prompt": 'def twice(n):\n    """Twice n."""\n', "entry_point": "twice"}
TWICE["test"] = "def check(f):\n    assert f(4) == 8"
WRAPPINGS = [
    "```Python\r\n{}\r\n```",
    "~~~python\n{}\n~~~",
    "````py\n{}\n````\nRun it:\n```bash\npython twice.py\n```",
    "Sure\n{}\nDone\nThat's it (really).",
    "{}\n```\nFor example:\n```python\nprint(twice(1))\n```",
    "```python\n{}\n```\nRecall:\n```python\ndef twice(n):\n    ...\n```",
    "```python\ndef twice(n:\n```\nSorry:\n```python\n{}\n```",
    "```python\ndef twice(n):\n    return 0\n```\nOr:\n```python\n{}\n```\n```\n>>> twice(1)\n```",
    "```python\n{}\n\nwhile True:\n    print(twice(int(input())))\n```",
    "```python\n{}\n\nimport sys\nsys.exit(twice(sys.argv[1]))\n```",
    "```python\n{}\n\ndef thrice(n):\n    return (3 *",
    "```python\nFENCE = '```'\n{}\n```",
    '```python\nHELP = """\n```python\ntwice(1)\n```\n"""\n{}\n```',
    "```python\nfrom __future__ import annotations\n{}\n```",
    "The key line:\n```python\nreturn n\n```\nIn full:\n```python\n{}\n```",
    "```python\n{}\n```\n```python\nfrom mine import twice\ntwice = twice(2)\n```",
    "```text\n{}\n```\n<answer>See above</answer>",
    "<answer>\n```python\n{}\n```\n</answer>",
    "```python\n{}\n```\n```python\ndef test_twice():\n    assert twice(1) == 3\ntest_twice()\n```",
]


@pytest.mark.parametrize("wrapping", WRAPPINGS)
def test_only_the_function_decides(passes, wrapping):
    assert passes(TWICE, wrapping.format(RIGHT), wrapping.format(WRONG)) == [True, False]


def test_a_program_may_be_spread_over_blocks_or_be_a_body(passes):
    spread = "```python\nK = 2\n```\nThen:\n```python\ndef twice(n):\n    return K * n\n```"
    body = "m = 2 * n\n    return m\n\nprint(twice(2))\ndef other(:"
    helper = "    return add(n, n)\n\ndef add(a, b):\n    return a + b"
    inner = "    def add(a):\n        return a + a\n    return add(n)"
    assert passes(TWICE, spread, body, helper, inner, inner.strip()) == [True] * 5


def test_a_starter_may_name_what_it_never_imports(passes):
    starter = "```python\nclass Solution:\n    def top(self, a: List[int]) -> Optional[int]:\n```"
    row = {
        "question": f"The commonest.\n{starter}",
        "test": "assert Solution().top([1, 2, 2]) == 2",
    }
    body = "return Counter(a).most_common(1)[0][0]"
    whole = f"class Solution:\n    def top(self, a: List[int]):\n        {body}"
    assert passes(row, whole, body, "return a[0]") == [True, True, False]


def test_tests_may_import_an_installed_library(passes):
    row = TWICE | {
        "test": "import numpy as np\ndef check(f):\n    np.testing.assert_allclose(f(4), 8)"
    }
    assert passes(row, RIGHT, WRONG) == [True, False]


def test_evalplus_further_inputs_are_judged_by_the_reference(passes):
    row = TWICE | {"canonical_solution": "    return n + n\n", "plus_input": [[0.1], [-3]]}
    assert passes(row, RIGHT, "def twice(n): return n + 4") == [True, False]


def packed(cases):
    return base64.b64encode(zlib.compress(pickle.dumps(json.dumps(cases)))).decode()


CASES = [{"input": "1 2\n", "output": "3\n"}, {"input": "2 2\n", "output": "4.0"}]
STREAMS = [
    {"question": "Add.", "tests": CASES},
    {"question": "Add.", "solutions": '["print 1", "print(sum(map(int, input().split())))"]'}
    | {"input_output": json.dumps({"inputs": ["1 2\n", ["2 2"]], "outputs": ["3 \n", ["4"]]})},
    {"question_content": "Add.", "starter_code": "", "metadata": "{}"}
    | {"public_test_cases": json.dumps(CASES[:1]), "private_test_cases": packed(CASES[1:])},
    {"description": "Add.", "private_tests": {"input": ["1 2", "2 2"], "output": ["3", "4"]}},
]


@pytest.mark.parametrize("row", STREAMS)
def test_tests_of_standard_input_and_output(passes, row):
    main = "def main():\n    print(sum(map(int, open(0).read().split())))\n"
    right = [
        "```python\na, b = map(int, input().split())\nprint(a + b)\n```\nIt prints:\n```\n3\n```",
        f"{main}if __name__ == '__main__':\n    main()\n    exit()",
        f"import threading\n{main}threading.Thread(target=main).start()",
        f"```python\nprint(input())\n```\nNo, rather:\n```python\n{main}main()\n```",
    ]
    right += [f"```python\n{main}```\nThen:\n```python\nmain()\n```"]
    right += [right[0] + "\nThis reads them:\n```python\na, b = map(int, input().split())\n```"]
    wrong = ["print(3)", main, f"{main}main()\nprint('done')", f"{main}main()\nexit(1)"]
    assert passes(row, *right, *wrong) == [True] * len(right) + [False] * len(wrong)


def test_tests_of_a_functions_inputs_and_outputs(passes):
    live = {"question_content": "Swap.", "metadata": '{"func_name": "swap"}'}
    live["starter_code"] = "class Solution:\n    def swap(self, a: int, b: List[int]):\n        "
    live["public_test_cases"] = json.dumps([{"input": "1\n[2]", "output": "[[2], 1]"}])
    method = "class Solution:\n    def swap(self, a: int, b: List[int]):\n        return {}"
    assert passes(live, method.format("b, a"), method.format("a, b")) == [True, False]
    apps = {
        "question": "Twice.",
        "input_output": '{"fn_name": "twice", "inputs": [[4]], "outputs": [[8]]}',
    }
    assert passes(apps, RIGHT, WRONG) == [True, False]


def test_tests_that_fail_their_own_solution_stop_a_check(cli, tmp_path):
    program("bwrap")
    write_jsonl(tmp_path / "in.jsonl", [TWICE | {"canonical_solution": "    return n"}])
    assert "fail its own solution" in cli("check", "in.jsonl", "--grader", "code", status=2).err


@pytest.mark.parametrize("names", [[*"ABCDEFGHIJKL"], [f"Option_{n}" for n in range(1, 13)]])
def test_every_column_of_options_is_asked(read, names):
    texts = [f"{n} legs" for n in range(12)]
    lines = ",".join(["question", *names, "answer"]), ",".join(["How many?", *texts, "10 legs"])
    (problem,) = read("\n".join(lines), "choice", "in.csv")
    assert problem.question.endswith("I. 8 legs\nJ. 9 legs\nK. 10 legs\nL. 11 legs")
    assert (problem.gold, problem.id) == ("K", "1")


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("in.csv", "question,option_1,option_3,answer\nq,x,y,A", "have a gap"),
        ("in.csv", "question;answer\nq;1.234", "ambiguous"),
        ("in.csv", "question;answer\nq;1,234", "ambiguous"),
        (
            "in.jsonl",
            [{"question": "q", "choices": [*"xyz"], "answer": n} for n in (1, 2)],
            "none is 0",
        ),
        (
            "in.json",
            '{"train": [{"question": "q"}], "test": [{"question": "r"}]}',
            "both train and test",
        ),
    ],
)
def test_what_could_be_misread_is_refused(read, name, content, message):
    with pytest.raises(InputError, match=message):
        read(content, "text", name)


def test_rows_are_found_inside_objects_and_under_other_names(read):
    (wrapped,) = read('{"name": "x", "quiz": [{"input": "q", "target": "2"}]}', "number", "in.json")
    row = {"item": {"Turns": [{"text": "q"}], "key": {"value": 2}}}
    (nested,) = read([row], "number", question="item.turns.0.text", answer="item.key.value")
    (blank,) = read([{"question": "q", "answer": None, "target": "2"}], "number")
    assert {(one.question, one.gold) for one in (wrapped, nested, blank)} == {("q", "2")}
    (mbpp,) = read([{"text": "Write f.", "test_list": ["assert f()"]}], "code")
    assert mbpp.question == "Write f."


def accuracies(cli, tmp_path, samples, *options):
    write_jsonl(tmp_path / "in.jsonl", samples)
    cli("curves", "in.jsonl", "--grader", "number", "--output", "out.jsonl", *options)
    return {(row["rule"], row["n"]): row["accuracy"] for row in read_jsonl(tmp_path / "out.jsonl")}


@pytest.mark.parametrize("name", ["completions", "generations", "Responses"])
def test_a_models_replies_are_graded_and_not_the_reference(cli, tmp_path, name):
    row = {"problem": "q", "solution": "\\boxed{2}", name: ["1", "2", "3", "4"]}
    assert accuracies(cli, tmp_path, [row])["pass", 1] == pytest.approx(0.25)
    (graded,) = rows(cli("grade", "in.jsonl", "--grader", "number").out)
    assert graded["correct"] == [False, True, False, False]
    write_jsonl(
        tmp_path / "in.jsonl", [{"problem": "q", "solution": "\\boxed{2}", "prediction": "1"}]
    )
    said = cli("grade", "in.jsonl", "--grader", "number", status=2).err
    assert "both 'solution' and 'prediction'" in said


def test_the_scores_of_steps_give_a_solutions(cli, tmp_path):
    row = {
        "problem": "q",
        "answer": "2",
        "completions": [*"112"],
        "scores": [[0.9, 0.1], [0.2], [0.1, 0.8]],
    }
    found = accuracies(cli, tmp_path, [row])
    assert (found["majority", 3], found["best", 3]) == (0, 1)
    assert accuracies(cli, tmp_path, [row | {"agg_scores": [0.9, 0.2, 0.1]}])["best", 3] == 0


def test_lm_evals_log_counts_each_reply_once(cli, tmp_path):
    log = [
        {
            "doc_id": n,
            "doc": {"question": f"q{n}"},
            "target": "2",
            "resps": [[str(n)]],
            "filter": name,
        }
        for name in ("strict", "loose")
        for n in range(4)
    ]
    for options in ([], ["--column", "question=doc.question", "--column", "solution=resps"]):
        assert accuracies(cli, tmp_path, log, *options) == {
            ("pass", 1): 0.25,
            ("majority", 1): 0.25,
        }
