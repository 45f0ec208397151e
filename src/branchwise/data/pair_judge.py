"""A language model's verdict on whether two steps say the same (Fetch's prompting route)."""

import re
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from branchwise.data.settings import PairSettings
from branchwise.engine.backend import Request
from branchwise.engine.policies.options import ServerOptions
from branchwise.files import Row
from branchwise.journal import Journal
from branchwise.search.requests import Likelihood, Search
from branchwise.search.tree import Tree
from branchwise.solver.resuming import journalled
from branchwise.solver.solver import Solver
from branchwise.tasks.grading.extraction import without_thinking
from branchwise.tasks.problem import Problem

QUESTION = (
    "Two solutions of one problem go on in these ways.\nFirst: {}\nSecond: {}\n"
    "Do both steps establish the same thing, with the same numbers? Reply Yes or No."
)
REQUESTS_AT_ONCE = 8
JUDGE_TOKENS = 1024  # as it may think first


def judge_pairs(
    pairs: Sequence[tuple[str, str]], settings: PairSettings, scratch: Path
) -> list[float | None]:
    """1 for the same, 0 for different, and None where the judge gave no verdict."""
    questions = [QUESTION.format(*pair) for pair in pairs]
    if settings.judge_url:
        journal = _ask_server(questions, settings, scratch)
    else:
        journal = _ask_engine(questions, str(settings.judge), scratch)
    return [entry["label"] for entry in journal]


def _ask_engine(questions: Sequence[str], model: str, scratch: Path) -> Journal:
    plain = {"prompt": "{question}\n", "system": None, "shots": 0}
    solver = Solver(model, task={"name": "custom"} | plain)

    def work(_: Problem, tree: Tree) -> Search[Row]:
        codec, prompt = solver.engine.policy.codec, tree.root.tokens()
        replies = codec.steps(["Yes", "No"], finished=False)
        if len(prompt) + max(map(len, replies)) > solver.engine.context:
            return {"label": None}
        yes, no = yield Likelihood([(prompt, reply) for reply in replies])
        return {"label": float(sum(yes) > sum(no))}

    return journalled(solver, [*map(Problem, questions)], work, scratch, "judging")


def _ask_server(questions: Sequence[str], settings: PairSettings, scratch: Path) -> Journal:
    from branchwise.engine.policies.chat import ChatEndpoint

    model, variable = str(settings.judge), settings.judge_key_variable
    server = {"urls": settings.judge_url, "served_as": model, "retries": 2}
    server |= {"api_key_variable": variable} if variable else {}
    judge = ChatEndpoint(model, ServerOptions.parse(server, "judge_url"), thinking=False)

    def ask(index: int) -> Row:
        said = without_thinking(judge.reply(Request.of(questions[index], JUDGE_TOKENS)).text)
        verdict = re.match(r"\W*(yes|no)\b", said.lower())
        return {"label": float(verdict[1] == "yes") if verdict else None}

    journal = Journal(scratch / "judging")
    with ThreadPoolExecutor(REQUESTS_AT_ONCE) as threads:
        return journal.fill(
            len(questions), "judging", lambda todo: enumerate(threads.map(ask, todo))
        )
