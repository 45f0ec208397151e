"""`branchwise score`."""

from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path

from branchwise.cli import options
from branchwise.errors import InputError
from branchwise.files import Row
from branchwise.journal import Journal, journal_beside
from branchwise.models.cards import CARD, VerifierCard
from branchwise.progress import notice
from branchwise.solver.solver import Solver
from branchwise.tasks.cells import Columns
from branchwise.tasks.samples import read_attempts
from branchwise.workspace import layout
from branchwise.workspace.changed_models import kind_of


def run_score(solver: Solver, file: Path, columns: Columns, output: Path | None) -> None:
    if not (solver.settings.verifier or solver.settings.outcome_verifier):
        raise InputError("name a --verifier to score with")
    attempts = list(read_attempts(file, solver.task, columns))
    # A question's solutions are scored together, so that its prompt is read once.
    distinct: dict[str, dict[str, None]] = defaultdict(dict)
    for one in attempts:
        distinct[one.problem.question] |= dict.fromkeys(one.solutions)
    work = [(question, [*solutions]) for question, solutions in distinct.items()]

    def scored(todo: list[int]) -> Iterator[tuple[int, Row]]:
        found = solver.score_many([work[index] for index in todo])
        return ((position, {"scores": scores}) for position, scores in found)

    with journal_beside(output) as partial:
        solver.load()  # before the journal, so that a wrong model name costs no progress
        journal = Journal(partial, solver.identity([], work))
        scores = {
            (question, solution): score
            for (question, own), entry in zip(
                work, journal.fill(len(work), "scoring", scored), strict=True
            )
            for solution, score in zip(own, entry["scores"], strict=True)
        }
        options.emit(
            (
                one.with_scores([scores[one.problem.question, s] for s in one.solutions])
                for one in attempts
            ),
            output,
        )
    if unscored := sum(score is None for score in scores.values()):
        notice(f"{unscored} solutions are empty or too long for the model, and have no score")


def run_export(model: Path, folder: Path, policy: str | None) -> None:
    from branchwise.api.exporting import export_policy, export_verifier

    if not model.is_dir():
        raise InputError(f"{model}: no such model folder")
    if (kind := kind_of(model)) != "verifier":
        export_policy(Solver.from_bundle(model).main.policy if kind == "bundle" else model, folder)
        print(f"Wrote {folder}. Its {CARD} has the prompt that it was trained with.")
        return
    beside = model.resolve().parent.parent / layout.POLICY.name  # as in a workspace, or a round
    policy = policy or (str(beside) if beside.is_dir() else policy_of([str(model)]))
    export_verifier(policy, model, folder)
    print(f"Wrote {folder}. Its README.md shows how to score with it.")


def policy_of(verifiers: list[str]) -> str:
    """For scoring, the policy only supplies the tokenizer, or a probe's states."""
    folders = [name for name in verifiers if Path(name).is_dir()]
    if not folders:
        raise InputError(
            "name a --verifier; and unless it is a folder that records one, a --policy"
        )
    policy = VerifierCard.load(folders[0]).policy
    if "/" not in policy and not Path(policy).is_dir():  # a fingerprint of trained weights
        raise InputError(f"name the --policy that {folders[0]} was trained for")
    return policy
