"""The papers' natural-language benchmarks. Their few-shot examples were written for branchwise."""

from collections.abc import Mapping
from typing import Any, ClassVar

from branchwise.tasks.format import STATED_ANSWER, Example, StepFormat
from branchwise.tasks.grading.latex import LatexGrader
from branchwise.tasks.grading.truth import TruthGrader
from branchwise.tasks.prompts import SENTENCES
from branchwise.tasks.task import Task

_WORD_PROBLEMS = (
    Example(
        question="A shelf holds 4 boxes of 6 mugs. If 5 mugs break, how many are left?",
        solution="The shelf holds 4 * 6 = 24 mugs.\nThat leaves 24 - 5 = 19 mugs.\n#### 19",
    ),
    Example(
        question="Ivo pays $18 for 3 plants. How much would 7 plants cost?",
        solution="One plant costs 18 / 3 = $6.\nSeven plants cost 7 * 6 = $42.\n#### 42",
    ),
    Example(
        question="Mei cycles 12 km on Monday, half as far on Tuesday, and 9 km more on Wednesday "
        "than on Tuesday. How far does she cycle in all?",
        solution="On Tuesday she cycles 12 / 2 = 6 km.\nOn Wednesday she cycles 6 + 9 = 15 km.\n"
        "In all she cycles 12 + 6 + 15 = 33 km.\n#### 33",
    ),
    Example(
        question="A choir has 40 singers, and 35% of them are altos. How many are not altos?",
        solution="There are 40 * 0.35 = 14 altos.\nSo 40 - 14 = 26 singers are not altos.\n#### 26",
    ),
)
_COMPETITION_PROBLEMS = (
    Example(
        question="If $4x + 1 = 7$, what is $x^2$?",
        solution="From $4x = 6$ we get $x = \\frac{3}{2}$.\nSquaring gives $x^2 = \\frac{9}{4}$.\n"
        "The answer is $\\boxed{\\frac{9}{4}}$.",
    ),
    Example(
        question="A square has area 10. How long is its diagonal?",
        solution="Its side is $\\sqrt{10}$.\nThe diagonal is $\\sqrt{10} \\cdot \\sqrt{2} = "
        "2\\sqrt{5}$.\nThe answer is $\\boxed{2\\sqrt{5}}$.",
    ),
)
_DEDUCTION = Example(
    question='Every heron is a bird. Birds are not furry. Pip is a heron. Is the statement "Pip is '
    'furry" true or false?',
    solution="Pip is a heron.\nEvery heron is a bird.\nPip is a bird.\nBirds are not furry.\n"
    "Pip is not furry.\nThe answer is false.",
)


class GSM8K(Task):
    """Also GSM-Plus, whose unanswerable questions have the gold `None`."""

    format = StepFormat(examples=_WORD_PROBLEMS, shots=2)
    search_defaults: ClassVar[Mapping[str, Any]] = {"depth": 12, "max_tokens": 400}


class Mawps(Task):
    """Word problems of one to three operations, and SVAMP's harder variations on them."""

    format = SENTENCES.model_copy(update={"final": STATED_ANSWER})
    search_defaults: ClassVar[Mapping[str, Any]] = {"max_tokens": 128}


class Math(Task):
    """MATH, MATH500, AIME25 and Minerva Math."""

    grader = LatexGrader()
    format = StepFormat(
        prompt="Problem: {question}\nReason step by step, and end with the answer in \\boxed{}.\n",
        examples=_COMPETITION_PROBLEMS,
    )
    search_defaults: ClassVar[Mapping[str, Any]] = {"step_tokens": 256, "max_tokens": 2000}


class PrOntoQA(Task):
    grader = TruthGrader()
    format = StepFormat(prompt="{question}\n", examples=(_DEDUCTION,), shots=1)
    search_defaults: ClassVar[Mapping[str, Any]] = {"depth": 15, "max_tokens": 200}
