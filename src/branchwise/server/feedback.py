"""What is logged of a request, and taking a client's word on it."""

from collections.abc import Sequence

from branchwise.files import Row
from branchwise.server.guard import Refusal
from branchwise.server.log import Log
from branchwise.server.schemas import Generation, Judgement
from branchwise.tasks.grading.extraction import MAX_ANSWER_CHARS
from branchwise.tasks.grading.structures import spelled
from branchwise.tasks.problem import Problem
from branchwise.tasks.task import Task

LOGGED = ("answer", "status", "score", "confidence", "method", "seed", "bundle")


def samples_of(request: Generation, replies: Sequence[tuple[str, str, Row]]) -> list[Row]:
    """Each reply is a question, a solution and what its search says of itself."""
    prompt, context = request.prompts()[0], dict[str, object]()
    if isinstance(prompt, tuple):
        turns = [turn for turn in prompt if turn.content.strip()]
        if request.uses_tools or sum(turn.role != "system" for turn in turns) > 1:
            context["messages"] = [turn._asdict() for turn in prompt]
        elif system := "\n\n".join(turn.content for turn in turns if turn.role == "system"):
            context["system"] = system
    return [
        {"model": request.model, "question": question, "solution": solution}
        | {key: search[key] for key in LOGGED if key in search}
        # A model without a chat template has the system prompt in its question.
        | {key: one for key, one in context.items() if not question.startswith(str(one))}
        for question, solution, search in replies
    ]


def take(judgement: Judgement, log: Log | None, task: Task) -> Row:
    """Returns the sample, with whether it was `correct`."""
    if not log:
        raise Refusal(404, "this server keeps no log; start it with --log")
    if not (sample := log.find(judgement.id, judgement.choice)):
        raise Refusal(404, "the log has no such reply", param="id")
    given, correct = judgement.answer, judgement.correct
    gold = None if given is None else given.strip() if isinstance(given, str) else spelled(given)
    if gold:
        if len(gold) > MAX_ANSWER_CHARS:
            raise Refusal(400, f"the answer is over {MAX_ANSWER_CHARS} characters", param="answer")
        if fault := task.grader.unreadable(Problem(sample["question"], gold)):
            raise Refusal(400, fault, param="answer")
        # A grader's own function may know other ways to be right, and is not run for a client.
        agrees = sample["answer"] is not None and task.equivalent(gold, sample["answer"])
        if correct is None and (agrees or not task.grader.reads_rows):
            correct = agrees
    try:
        log.judge(sample, correct, gold or None)
    except OSError as error:
        raise Refusal(507, f"the feedback could not be stored: {error.strerror}") from None
    return sample | {"correct": correct}
