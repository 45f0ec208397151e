"""Ways to pose a problem to a model that was never trained on our format."""

import itertools
from collections.abc import Sequence

from branchwise.tasks.format import Example, StepFormat
from branchwise.tasks.grading.grader import Grader
from branchwise.tasks.problem import Problem

EXAMPLES = 3  # of the user's own problems, in a prompt
MOST_LABELS = 6  # a task with no more answers than that gets an example of each
POSING_KEYS = {"prompt", "examples", "shots"}  # in which these prompts differ
PLAIN = "{question}\n"
_ENDINGS = {
    "math": "the answer in \\boxed{}",
    "choice": '"The answer is" and the letter of your choice',
    "json": "the answer as JSON",
    "truth": '"The answer is true" or "The answer is false"',
}

_QUESTIONS = (
    "A shelf holds 4 boxes of 6 mugs. If 5 mugs break, how many mugs are left?",
    "Ivo had some stamps. He got 17 more, and now he has 42. How many stamps did he have at first?",
    "Mei picked 15 plums and 9 pears, and Omar picked 21 plums. They share the plums equally "
    "among 4 bags. How many plums go in each bag?",
)


def _worked(*solutions: str) -> StepFormat:
    pairs = zip(_QUESTIONS, solutions, strict=True)
    examples = tuple(Example(question=question, solution=solution) for question, solution in pairs)
    return StepFormat(prompt=PLAIN, examples=examples, shots=len(examples))


SENTENCES = _worked(
    "There are 4 boxes of 6 mugs, so there are 4 * 6 = 24 mugs.\n"
    "5 mugs break, so 24 - 5 = 19 mugs are left.\nThe answer is 19.",
    "Ivo has 42 stamps now, after getting 17 more.\n"
    "So at first he had 42 - 17 = 25 stamps.\nThe answer is 25.",
    "Mei picked 15 plums and Omar picked 21 plums, so there are 15 + 21 = 36 plums.\n"
    "They go into 4 bags, so each bag gets 36 / 4 = 9 plums.\nThe answer is 9.",
)
SUMS = _worked(
    "Mugs at first: 4 * 6 = 24\nMugs left: 24 - 5 = 19\nThe answer is 19.",
    "Stamps at first: 42 - 17 = 25\nThe answer is 25.",
    "Plums in all: 15 + 21 = 36\nPlums in each bag: 36 / 4 = 9\nThe answer is 9.",
)


def own_examples(train: Sequence[Problem]) -> list[Problem]:
    """The last few problems with different answers, as a model favours those that it is shown."""
    by_gold: dict[str, Problem] = {}
    for problem in reversed(train):
        if problem.gold:
            by_gold.setdefault(problem.gold.casefold(), problem)
    distinct = [*by_gold.values()]
    shown = distinct if len(distinct) <= MOST_LABELS else distinct[:EXAMPLES]
    more = (problem for problem in reversed(train) if problem.gold and problem not in shown)
    shown += itertools.islice(more, max(EXAMPLES - len(shown), 0))
    return shown[::-1] if len(train) > 2 * len(shown) else []


def prompts_for(
    kind: str, grader: Grader, own: Sequence[Problem], whole_replies: bool = False
) -> dict[str, StepFormat]:
    """By name, the prompts worth trying for a kind of answer. `own` may serve as examples."""
    ending = _ENDINGS.get(kind, '"The answer is ..."')
    instruction = f"{{question}}\nThink step by step, and end with {ending}.\n"
    prompts = {"instruction": StepFormat(prompt=instruction)}
    if whole_replies or grader.reads_rows:
        prompts["plain"] = StepFormat(prompt=PLAIN)
    if kind == "number":
        prompts |= {"worked sentences": SENTENCES, "worked sums": SUMS}
    worked = bool(own) and all(problem.solutions for problem in own)
    if worked or (own and kind != "number"):
        examples = tuple(_example(problem, grader, whole_replies) for problem in own)
        prompts["own examples"] = StepFormat(prompt=PLAIN, examples=examples, shots=len(examples))
    return prompts


def _example(problem: Problem, grader: Grader, whole_reply: bool) -> Example:
    solution = str(problem.gold) if whole_reply else next(iter(problem.solutions), "")
    if not (whole_reply or grader.stated(solution)):
        solution = f"{solution}\nThe answer is {problem.gold}.".strip()
    return Example(question=problem.question, solution=solution)
