"""A request's prompt, as the model is asked it."""

from collections.abc import Sequence

from branchwise.search.node import Step
from branchwise.server.guard import Refusal
from branchwise.server.schemas import Prompt
from branchwise.solver.solver import Solver
from branchwise.tasks.format import Turn
from branchwise.tasks.problem import Problem


def pose(solver: Solver, index: int, prompt: Prompt) -> tuple[Problem, Step]:
    """The problem, and the root of its tree."""
    codec = solver.engine.policy.codec
    before: list[Turn] = []
    after: list[Turn] = []
    if isinstance(prompt, list):
        if max(prompt) >= len(codec.tokenizer):
            raise Refusal(400, f"the model has no token {max(prompt)}", param="prompt")
        question = codec.text(tuple(prompt))
    elif isinstance(prompt, tuple):
        turns = [turn for turn in prompt if turn.content.strip()]
        asked = [number for number, turn in enumerate(turns) if turn.role == "user"]
        if codec.chat and asked:
            before, (_, question), after = (
                turns[: asked[-1]],
                turns[asked[-1]],
                turns[asked[-1] + 1 :],
            )
        else:  # a model without a chat template knows no roles
            question = "\n\n".join(turn.content for turn in turns)
    else:
        question = prompt
    problem = solver.problem(index, question)
    root = solver.pose(problem.question, before, after)
    check_fit(solver, root.tokens)
    return problem, root


def check_fit(solver: Solver, tokens: Sequence[int]) -> None:
    status = solver.refusal(tokens)
    if status == "too_long":
        message = f"{len(tokens)} tokens do not fit the context of {solver.engine.context}"
        raise Refusal(400, message, "context_length_exceeded")
    if status == "unknown_tokens":
        raise Refusal(400, "the text has words that the model's tokenizer lacks")
