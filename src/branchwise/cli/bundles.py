"""`branchwise bundle` and `promote`."""

import shutil
import tempfile
from contextlib import chdir
from pathlib import Path
from typing import Any

from branchwise.cli.compare import Contest, gate_of
from branchwise.cli.options import Workspace, required_workspace
from branchwise.cli.solvers import build_solver
from branchwise.errors import InputError
from branchwise.files import atomic, remove, write_text
from branchwise.progress import notice
from branchwise.reports.comparison import clear_gain, compare
from branchwise.solver.bundle import Bundle
from branchwise.solver.shelf import Shelf
from branchwise.stages.report.findings import Findings
from branchwise.stages.report.tracking import track
from branchwise.tasks import feedback
from branchwise.tasks.store import load_located
from branchwise.workspace import layout
from branchwise.workspace.bundling import write_bundle
from branchwise.workspace.params import Params


def run_bundle(folder: Path) -> None:
    bundle = _write(required_workspace(), folder)
    print(f"Wrote the bundle {bundle.id}. To serve it: branchwise serve --bundle {folder}")


def _write(workspace: Workspace, folder: Path) -> Bundle:
    solver = build_solver(workspace)
    params, root = Params.load(workspace.root / layout.PARAMS), workspace.root
    try:
        findings = Findings(params, root)
        run = findings.metrics.get(findings.used, {})
    except InputError:
        run = {}
    if not run:
        notice("warning: the bundle has no figures, as the results are out of date")
    return write_bundle(folder, solver, params, root, run)


def run_promote(given: str | None, changes: dict[str, Any], force: bool, trust: bool) -> bool:
    """Whether the bundle, by default one of the workspace as it is, is now the one to serve."""
    workspace = required_workspace()
    shelf = Shelf(workspace.root / layout.BUNDLES)
    write_text(shelf.folder / ".gitignore", "*\n")
    with tempfile.TemporaryDirectory(prefix=".", dir=shelf.folder) as scratch:
        if not given:
            _write(workspace, Path(scratch, "new"))
        bundle, folder = Bundle.open(given or str(Path(scratch, "new")))
        if shelf.promoted() == (place := shelf.folder / bundle.id) and not force:
            print(f"The bundle {bundle.id} is promoted already.")
            return True
        contest = Contest(workspace, gate_of(workspace, changes))
        text, passed = _judged(contest, shelf, folder, bundle, force, trust or not given)
        write_text(workspace.root / layout.GATES / f"bundle-{bundle.id}.md", text)
        if passed:
            if folder.resolve() != place.resolve():
                with atomic(place) as draft:
                    shutil.copytree(folder, draft, copy_function=shutil.copyfile)
            shelf.promote(bundle.id)
    print(text, end="")
    if passed:
        with chdir(workspace.root):
            track(workspace.params, layout.BUNDLES / bundle.id)
    return passed


def _judged(
    contest: Contest, shelf: Shelf, folder: Path, bundle: Bundle, force: bool, trust: bool
) -> tuple[str, bool]:
    def verdict(passed: bool, why: str, table: str = "") -> tuple[str, bool]:
        word = "Promoted" if passed else "Not promoted"
        return f"{table}**{word}**: the bundle {bundle.id} {why}.\n", passed

    solver, gate = contest.bundled(str(folder), trust), contest.gate
    if force:
        solver.load()
        return verdict(True, "was forced")
    if bundle.id in shelf.history().withdrawn:
        return verdict(False, "was withdrawn; --force promotes it again")
    scratch = (root := shelf.folder.parent) / layout.PROGRESS / "promote"
    new = old = contest.rows(solver, bundle.id, scratch)
    if served := shelf.promoted():  # what it needed of trust, it was given when it was promoted
        old = contest.rows(contest.bundled(str(served), trust=True), served.name, scratch)
    remove(scratch)
    # Any other model mends some of the old one's mistakes, which must not hide a loss elsewhere.
    split = load_located(root / layout.PROBLEMS / f"{gate.split}.jsonl")
    from_use = {problem.question for place, problem in split if place == feedback.SOURCE}
    before, after = ([r for r in rows if r["question"] not in from_use] for rows in (old, new))
    margins = gate.accuracy_margin, gate.token_margin
    table, passed = compare(before, after, *margins, gate.least_problems)
    if not passed:
        return verdict(False, "has not passed the gate", f"{table}\n")
    if not served:
        return verdict(True, "is the first")
    gain = clear_gain(old, new, gate.token_margin)
    return verdict(
        bool(gain), f"is {gain or 'not clearly better'} than {served.name}", f"{table}\n"
    )


def run_back() -> None:
    shelf = Shelf(required_workspace().root / layout.BUNDLES)
    bundle, _ = Bundle.open(str(shelf.previous()))
    shelf.withdraw()
    print(f"The bundle {bundle.id} is promoted again.")
