"""Bringing a workspace up to date, with the user's edits and the finished results kept.

Each step can be done again, so an upgrade that was interrupted is finished by the next.
"""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple

from branchwise.errors import InputError
from branchwise.files import fingerprint, read_versioned, write_json
from branchwise.migrations import from_0_1, from_0_2, regrading
from branchwise.migrations.template import replace_template
from branchwise.workspace import create, dvc_internals, layout
from branchwise.workspace.dvc_graph import Stage, stale_stages
from branchwise.workspace.editing import change_params, has_aliases, without_aliases, write_yaml
from branchwise.workspace.inputs import (
    apart_from_us,
    inputs_of,
    stored_inputs,
    unseen_inputs,
    write_inputs,
)
from branchwise.workspace.params import Params, read_yaml
from branchwise.workspace.run_plan import evaluations
from branchwise.workspace.template import template_files, write_record

PLAN = layout.PROGRESS / "upgrade.json"
NEW_SECTIONS = ("trials", "pools", "adapting", "rungs")  # that dvc.yaml reads


class Upgraded(NamedTuple):
    notes: list[str]
    kept: list[str]  # stages
    rerun: list[str]


def upgrade(root: Path, keep_results: bool = True) -> Upgraded:
    file = root / layout.PARAMS
    raw = read_yaml(file)
    missing = [name for name in NEW_SECTIONS if name not in raw]
    if raw.get("trials") and "sampling" not in raw.get("rollouts", {}):
        missing.append("rollouts.sampling")
    params = change_params(root, {name: {} for name in missing})
    if has_aliases(file):
        write_yaml(file, without_aliases(read_yaml(file, keep_comments=True)))
    notes = replace_template(root)
    from_0_1.remove_code_link(root)
    create.make_folders(root)
    create.ignore_outputs(root)
    create.track_raw_files(root, params)

    stages = dvc_internals.read_stages(root)
    kept = _keep_finished(root, stages, params, notes) if keep_results else []
    params = Params.load(root / layout.PARAMS)
    write_inputs(stages.values(), params, root)
    for scratch in (root / layout.PROGRESS).glob("*/*-*") if keep_results else ():
        if scratch.is_dir():
            (scratch / layout.CARRIED_OVER).touch()
    write_record(root)

    rerun = stale_stages(root) - {layout.INPUTS.name}
    for stage in stages.values():
        if rerun.intersection(stage.parents):
            rerun.add(stage.name)
    return Upgraded(notes, [n for n in kept if n not in rerun], [n for n in stages if n in rerun])


def _keep_finished(
    root: Path, stages: Mapping[str, Stage], params: Params, notes: list[str]
) -> list[str]:
    """Tell DVC that the stages of which only branchwise's own code has changed are up to date."""
    # What follows rewrites files that dvc.lock names, after which this could not be found again.
    if (plan := root / PLAN).is_file() and (noted := read_versioned(plan, 1))["of"] == _state(root):
        finished, notes[:] = {*noted["finished"]}, [*dict.fromkeys([*notes, *noted["notes"]])]
    else:
        finished = _finished(root, stages, params, notes)
        noted = {"of": _state(root), "finished": sorted(finished), "notes": notes}
        write_json(plan, {"format_version": 1} | noted)
    params = Params.load(root / layout.PARAMS)
    kept = [stage for stage in stages.values() if stage.name in finished]
    with _keeping_progress(root, stages, params):
        for stage in kept:
            from_0_1.add_new_outputs(stage, root)
            from_0_2.add_how_drawn(stage, params, root)
    write_inputs(stages.values(), params, root)
    whole = [s.name for s in kept if all((root / path).exists() for path in [*s.deps, *s.outs])]
    dvc_internals.commit(root, whole)
    plan.unlink()
    return whole


def _state(root: Path) -> str:
    """Of what the user could change between an interrupted upgrade and the next."""
    given = (layout.PARAMS, layout.PIPELINE, layout.LOCK, layout.RAW)
    plugins = sorted((root / layout.PLUGINS).rglob("*.py"))
    return fingerprint(*(root / path for path in given if (root / path).exists()), *plugins)


@contextmanager
def _keeping_progress(root: Path, stages: Mapping[str, Stage], params: Params) -> Iterator[None]:
    """Unfinished work is named for its inputs' hashes, which a change of format alone changes."""

    def name_now(stage: Stage) -> str:
        return inputs_of(stage, params, root).key.partition("-")[0]

    begun = [
        (stage, folder)
        for stage in stages.values()
        if any((root / layout.progress_of(stage.name)).glob("*-*"))
        and all((root / path).exists() for path in stage.deps)
        for folder in (root / layout.progress_of(stage.name)).glob(f"{name_now(stage)}-*")
    ]
    yield
    for stage, folder in begun:
        folder.rename(folder.with_name(f"{name_now(stage)}-{folder.name.partition('-')[2]}"))


def _finished(
    root: Path, stages: Mapping[str, Stage], params: Params, notes: list[str]
) -> set[str]:
    ours = (from_0_1.CODE_LINK, *template_files())
    as_they_ran, locked = dvc_internals.as_they_ran(root, apart_from=ours), _locked(root)
    finished = {
        name
        for name in as_they_ran - {"report"}  # it is quick, and tells results as this release does
        if name in stages and _has_same_unseen_inputs(stages[name], params, root)
    }
    for name in params.searches:
        if f"search@{name}" in finished and f"choose@{name}" not in locked:
            from_0_2.add_choice(root, name)
            finished.add(f"choose@{name}")
    if "rollouts" in locked and not (params.rollouts.file or "samples" in locked):
        from_0_1.add_no_samples(root)
        finished.add("samples")

    finished -= (misread := {*_reread(root, params, finished, notes)})
    params = Params.load(root / layout.PARAMS)
    if "prepare" in locked and not misread:
        from_0_2.add_ledger(root, params)
    return finished - _regrade(
        root, params, [s for s in stages.values() if s.name in finished], notes
    )


def _locked(root: Path) -> set[str]:
    lock = root / layout.LOCK
    return {*read_yaml(lock).get("stages", {})} if lock.exists() else set()


def _reread(root: Path, params: Params, finished: set[str], notes: list[str]) -> Iterator[str]:
    """The stages that would now make other problems. The splits stay, unless they were misread."""
    faults = {
        f"read@{s}": regrading.misread(root, params, s)
        for s in params.data.files
        if f"read@{s}" in finished
    }
    if "prepare" in finished and not any(faults.values()):
        faults["prepare"] = regrading.missplit(root, params)
        as_before = params.data.model_copy(update={"group": "question"})
        if (
            faults["prepare"]
            and params.data.group is None
            and not regrading.missplit(root, params.model_copy(update={"data": as_before}))
        ):
            change_params(root, {"data.group": "question"})
            notes.append(
                "To keep your splits, params.yaml now has `data.group: question`. They part "
                "questions that differ only in names and numbers, which may flatter the results. "
                "Delete that line to split anew and train again."
            )
            return
    for stage, fault in faults.items():
        if fault:
            notes.append(f"{stage} has to run again, and all that follows it: {fault}.")
            yield stage


def _regrade(root: Path, params: Params, finished: list[Stage], notes: list[str]) -> set[str]:
    """Grade stored samples again. Returns the stages that have to follow labels that moved."""
    redone: set[str] = set()
    # An earlier release may have made fewer runs.
    plan = {name: one for name, one in evaluations(params).items() if (root / one.folder).is_dir()}
    for stage in finished:
        try:
            if stage.script in ("label", "collect"):
                (table,) = (Path(out) for out in stage.outs if out.endswith(".parquet"))
                if moved := regrading.relabel(root, params, table):
                    # A later round's table names this one's hash, but its samples are as good.
                    readers = {
                        s.name
                        for s in finished
                        if table.as_posix() in s.deps and s.script != "collect"
                    }
                    redone |= readers
                    models = [
                        o for s in finished if s.name in readers for o in s.outs if "models/" in o
                    ]
                    notes.append(
                        f"{moved} labels in {table} have changed. These models learned from "
                        f"the old ones, and will be trained again: {', '.join(models) or 'none'}."
                    )
            for name in plan if stage.script == "search" else ():
                if name.partition("/")[0] == stage.entry and (
                    moved := regrading.regrade_run(root, params, plan[name])
                ):
                    notes.append(
                        f"The run '{name}' is graded again, and {moved} verdicts have changed."
                    )
                    if plan[name].settings.keys() & {"choose", "calibrate"}:  # on the old verdicts
                        redone |= {stage.name, f"choose@{stage.entry}"}
        except InputError as error:
            notes.append(f"{stage.name} has to run again: {error}.")
            redone.add(stage.name)
    return redone


def _has_same_unseen_inputs(stage: Stage, params: Params, root: Path) -> bool:
    if not (stored := stored_inputs(stage, root)):
        return True
    # 0.2 hashed only the parts of a plug-in that were named, and asked no server for its model.
    ways = (unseen_inputs(stage, params, root, whole) for whole in (True, False))
    return any(apart_from_us(stored).items() <= apart_from_us(now).items() for now in ways)
