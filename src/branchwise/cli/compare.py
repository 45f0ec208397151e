"""`branchwise compare`."""

import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

from branchwise.cli import options
from branchwise.cli.solvers import build_solver, bundled_solver
from branchwise.data.outcomes import Outcomes
from branchwise.errors import InputError
from branchwise.files import Row, fingerprint, remove
from branchwise.models.cards import VerifierCard, policy_identity
from branchwise.progress import notice
from branchwise.reports.comparison import compare, read_results
from branchwise.reports.runs import RESULTS
from branchwise.reports.tables import markdown
from branchwise.solver.resuming import solve_resumably
from branchwise.solver.solver import Solver
from branchwise.tasks.problem import Problem
from branchwise.tasks.reading import read_gradable
from branchwise.tasks.store import load_problems
from branchwise.workspace import layout
from branchwise.workspace.changed_models import changed_since, kind_of
from branchwise.workspace.settings import GateSettings
from branchwise.workspace.solving import keeping_draws


class Contest(NamedTuple):
    """How checkpoints are run, and on what."""

    workspace: options.Workspace | None
    gate: GateSettings
    source: Path | None = None
    task: str | None = None
    method: str | None = None
    assigned: list[str] | None = None

    def results(self, name: str, scratch: Path) -> list[Row]:
        path = Path(name, RESULTS) if Path(name, RESULTS).is_file() else Path(name)
        if path.is_file() or path.suffix == ".jsonl":
            return read_results(path)
        return self.rows(self._solver(name), name, scratch)

    def rows(self, solver: Solver, name: str, scratch: Path) -> list[Row]:
        problems = self._problems(solver)[: self.gate.limit]
        journal = solve_resumably(solver, problems, scratch / fingerprint(name), name)
        solver.close()
        rows = [entry["row"] for entry in journal]
        return rows if solver.task.checkable else _rewarded(rows, solver.task)

    def bundled(self, name: str, trust: bool = False) -> Solver:
        """In a workspace, its own task judges every bundle."""
        own = {}
        if workspace := self.workspace:
            judging = workspace.params.task.model_dump(include={"name", "options", "grader"})
            own = {f"task.{key}": value for key, value in judging.items()}
            own = keeping_draws(own, workspace.root)
        given = own | options.assignments("--set", self.assigned)
        return bundled_solver(name, trust, self.method, None, given)

    def _solver(self, name: str) -> Solver:
        if (kind := kind_of(name)) == "bundle":
            return self.bundled(name)
        workspace = self.workspace
        policy, verifiers = (name, None) if kind == "policy" else (None, [name])
        if policy and workspace and workspace.params.recommends_probe:
            verifiers = ["none"]  # it could read one of the two policies at most
        search = self.method, None, self.assigned, "0" if workspace else None
        solver = build_solver(workspace, self.task, policy, verifiers, *search)
        if policy and not solver.settings.host.loads_weights:
            raise InputError(f"a server would not have {name}: compare policies on another backend")
        return solver

    def _problems(self, solver: Solver) -> list[Problem]:
        workspace, source = self.workspace, self.source
        split = workspace and workspace.root / layout.PROBLEMS / f"{self.gate.split}.jsonl"
        if source:
            columns = options.columns_of(None, workspace, source)
            problems = [problem for _, problem in read_gradable(source, solver.task, columns)]
        elif split and split.exists():
            problems = load_problems(split)
        else:
            raise InputError("name the problems with --input, or run `dvc repro` in a workspace")
        if solver.task.needs_gold and any(problem.gold is None for problem in problems):
            raise InputError(f"{source}: every problem needs an answer to be compared on")
        return problems


def gate_of(workspace: options.Workspace | None, changes: dict[str, Any]) -> GateSettings:
    given = {key: value for key, value in changes.items() if value is not None}
    return GateSettings.parse((workspace.params.gate.model_dump() if workspace else {}) | given)


def run_compare(
    old: str | None,
    new: str | None,
    since: str | None,
    source: Path | None,
    changes: dict[str, Any],
    task: str | None,
    method: str | None,
    assigned: list[str] | None,
) -> bool:
    """Whether every comparison passes."""
    if bool(since) == bool(old) or bool(old) != bool(new):
        raise InputError("give either OLD and NEW, or --since REVISION")
    workspace = options.required_workspace() if since else options.workspace_for(task)
    gate = gate_of(workspace, changes)
    contest = Contest(workspace, gate, source, task, method, assigned)
    with tempfile.TemporaryDirectory() as temporary:
        scratch = workspace.root / layout.PROGRESS / "compare" if workspace else Path(temporary)
        pairs: list[tuple[Any, Any]] = [(old, new)]
        if since and workspace:
            remove(scratch / "old")
            pairs = changed_since(workspace.root, since, scratch / "old")
            pairs = [pair for pair in pairs if _on_one_policy(*pair, workspace.root)]
        verdicts = [
            _print(a, b, since, lambda name: contest.results(name, scratch), gate) for a, b in pairs
        ]
        remove(scratch)
    if not verdicts:
        print(f"No checkpoint has changed since {since}.")
    return all(verdicts)


def _on_one_policy(old: Path, new: Path, root: Path) -> bool:
    """Probes can be compared only if both read the workspace's policy."""
    cards = [VerifierCard.load(one) for one in (old, new) if kind_of(one) == "verifier"]
    if all(card.policy == policy_identity(root / layout.POLICY) for card in cards if card.probe):
        return True
    notice(f"{new} is not compared, as a probe cannot read another policy than its own")
    return False


def _rewarded(rows: list[Row], task: Any) -> list[Row]:
    root, params = options.required_workspace()
    rewards = Outcomes(task, params.reward_in(root), []).rewards(rows)
    return [row | {"reward": reward} for row, reward in zip(rows, rewards, strict=True)]


def _print(
    old: Any, new: Any, since: str | None, results: Callable[[str], list[Row]], gate: GateSettings
) -> bool:
    margins = gate.accuracy_margin, gate.token_margin
    text, passed = compare(results(str(old)), results(str(new)), *margins, gate.least_problems)
    print(markdown([["old", "new"], [f"{new} at {since}" if since else str(old), str(new)]]))
    print(text)
    return passed
