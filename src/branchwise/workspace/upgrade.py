"""Bringing a workspace up to date, with the user's edits and the finished results kept.

Each step can be done again, so an upgrade that was interrupted is finished by the next.
"""

import itertools
import shutil
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

from branchwise.data.imported import save_samples
from branchwise.errors import InputError
from branchwise.files import Row, fingerprint, read_versioned, write_bytes, write_json
from branchwise.workspace import create, layout, regrading
from branchwise.workspace.dvc_graph import Stage, read_stages, stale_stages
from branchwise.workspace.editing import change_params, has_aliases, without_aliases, write_yaml
from branchwise.workspace.inputs import apart_from_us, stored_inputs, unseen_inputs, write_inputs
from branchwise.workspace.layout import TEMPLATE
from branchwise.workspace.params import Params, read_yaml
from branchwise.workspace.run_plan import evaluations
from branchwise.workspace.template import read_record, template_files, write_record

CODE_LINK = "src/branchwise"  # through which the stages of 0.1 depended on the installed code
NEW_SECTIONS = ("trials", "pools")  # that dvc.yaml goes through, and 0.1 did not have


class Upgraded(NamedTuple):
    notes: list[str]
    kept: list[str]  # stages
    rerun: list[str]


def upgrade(root: Path, keep_results: bool = True) -> Upgraded:
    record, raw = read_record(root), read_yaml(root / layout.PARAMS)
    params = change_params(root, {name: {} for name in NEW_SECTIONS if name not in raw})
    if has_aliases(root / layout.PARAMS):
        write_yaml(
            root / layout.PARAMS,
            without_aliases(read_yaml(root / layout.PARAMS, keep_comments=True)),
        )
    notes = [*_merge_pipeline(root, record["pipeline"]), *_replace_files(root, record["files"])]
    notes += _scripts_to_port(root)
    if (link := root / CODE_LINK).is_symlink():
        link.unlink()
        if not any(link.parent.iterdir()):
            link.parent.rmdir()
    create.make_folders(root)
    create.track_raw_files(root, params)

    stages = read_stages(root)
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


def _replace_files(root: Path, given: Mapping[str, str]) -> Iterator[str]:
    new = {name: fingerprint(TEMPLATE / name) for name in template_files()}
    for name in {**given, **new}:
        path = root / name
        edited = path.exists() and fingerprint(path) not in (given.get(name), new.get(name))
        if edited and (given.get(name) == new.get(name) or path.suffix != ".py"):
            continue
        if edited:
            aside = path.with_name(f"{path.name}.yours-{fingerprint(path)[:6]}")
            shutil.copyfile(path, aside)
            yield (
                f"You had edited {name}, whose code is now in the package. Your version is kept "
                f"as {aside.name}, and no longer runs."
            )
        if name in new:
            write_bytes(path, (TEMPLATE / name).read_bytes())
        else:
            path.unlink(missing_ok=True)


def _scripts_to_port(root: Path) -> Iterator[str]:
    for script in sorted([*root.glob("stages/*.py"), *(root / layout.PLUGINS).rglob("*.py")]):
        if b"branchwise.pipeline" in script.read_bytes():
            yield (
                f"{script.relative_to(root)} imports branchwise.pipeline, which is gone. Make it a "
                "function of a StageRun, and run that with `branchwise stage MODULE:FUNCTION`."
            )


def _merge_pipeline(root: Path, given: Row) -> Iterator[str]:
    users = read_yaml(root / layout.PIPELINE, keep_comments=True)
    plain, new = read_yaml(root / layout.PIPELINE), read_yaml(TEMPLATE / layout.PIPELINE)
    if plain == given:
        write_bytes(root / layout.PIPELINE, (TEMPLATE / layout.PIPELINE).read_bytes())
    elif plain != new:
        merged = _without_link(three_way(given, plain, new))
        own = [name for name in plain["stages"] if name not in {**given["stages"], **new["stages"]}]
        # What is the user's alone keeps its comments.
        for name in (name for name in own if merged["stages"][name] == plain["stages"][name]):
            merged["stages"][name] = users["stages"][name]
        if merged != plain:
            aside = root / f"{layout.PIPELINE}.yours-{fingerprint(root / layout.PIPELINE)[:6]}"
            shutil.copyfile(root / layout.PIPELINE, aside)
            write_yaml(root / layout.PIPELINE, merged)
            yield f"Your changes to dvc.yaml are merged into the new one. The old is {aside.name}."


def three_way(given: Any, users: Any, new: Any) -> Any:
    """`new`, with the changes that lead from `given` to `users`. In a conflict, those win."""
    if users == given:
        return new
    if isinstance(users, dict) and isinstance(new, dict):
        given = given if isinstance(given, dict) else {}
        merged = {k: three_way(given.get(k), users.get(k), new.get(k)) for k in {**new, **users}}
        return {key: value for key, value in merged.items() if value is not None}
    if isinstance(users, list) and isinstance(new, list):
        given = given if isinstance(given, list) else []
        kept = [item for item in new if item in users or item not in given]
        return kept + [item for item in users if item not in given and item not in new]
    return new if users is None and given is None else users


def _without_link(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _without_link(own) for key, own in value.items()}
    if isinstance(value, list):
        return [own for own in value if not str(own).startswith(CODE_LINK)]
    return value


def _keep_finished(
    root: Path, stages: Mapping[str, Stage], params: Params, notes: list[str]
) -> list[str]:
    """Tell DVC that the stages of which only branchwise's own code has changed are up to date."""
    from dvc.repo import Repo

    locked = (
        read_yaml(root / layout.LOCK).get("stages", {}) if (root / layout.LOCK).exists() else {}
    )
    with Repo(str(root)) as repo, repo.lock:
        # DVC's commands would read and write the whole of dvc.lock for each stage.
        of_dvc = {one.name: one for one in repo.index.stages if not one.is_data_source}
        finished = [
            stage
            for stage in stages.values()
            if stage.name in locked
            and stage.name != "report"  # it is quick, and tells the results as this release does
            and _has_same_unseen_inputs(stage, params, root)
            and _is_finished(of_dvc[stage.name], locked[stage.name])
        ]
        redone = set(_reread(root, params, {stage.name for stage in finished}, notes))
        finished = [stage for stage in finished if stage.name not in redone]
        params = Params.load(root / layout.PARAMS)
        redone = _regrade(root, params, finished, notes)
        finished = [stage for stage in finished if stage.name not in redone]
        if "rollouts" in locked and not (params.rollouts.file or "samples" in locked):
            save_samples(root / layout.SAMPLES, {})
            finished += [stage for stage in stages.values() if stage.name == "samples"]
        for stage in finished:
            _add_new_outputs(stage, root)
        write_inputs(stages.values(), params, root)
        whole = [s for s in finished if all((root / p).exists() for p in [*s.deps, *s.outs])]
        for stage in whole:
            of_dvc[stage.name].save()
            of_dvc[stage.name].commit(relink=False)
        for file, own in itertools.groupby((of_dvc[s.name] for s in whole), lambda s: s.dvcfile):
            file.dump_stages([*own], update_pipeline=False)
    return [stage.name for stage in whole]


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
    plan = evaluations(params)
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
                        redone.add(stage.name)
        except InputError as error:
            notes.append(f"{stage.name} has to run again: {error}.")
            redone.add(stage.name)
    return redone


def _has_same_unseen_inputs(stage: Stage, params: Params, root: Path) -> bool:
    if not (stored := stored_inputs(stage, root)):
        return True
    return apart_from_us(stored) == apart_from_us(unseen_inputs(stage, params, root))


def _is_finished(stage: Any, locked: Row) -> bool:
    """Whether all that it was run with is as it was then. Outputs that are gone are restored."""
    from dvc.dependency import loads_from

    recorded = locked.get("params", {}).get(str(layout.PARAMS), {})
    now = {key: value for file in stage.params for key, value in file.read_params().items()}
    if stage.cmd != locked["cmd"] or any(now.get(key, was) != was for key, was in recorded.items()):
        return False
    for entry in locked.get("deps", ()):
        is_ours = entry["path"].startswith(CODE_LINK) or entry["path"] in template_files()
        (dep,) = loads_from(stage, [entry["path"]])
        if not is_ours and not (dep.exists and dep.get_hash().value == entry.get("md5")):
            return False
    made = [out for out in stage.outs if out.hash_info]
    for out in (out for out in made if not out.exists):
        out.checkout(allow_missing=True)
    return not any(out.workspace_status() for out in made)


def _add_new_outputs(stage: Stage, root: Path) -> None:
    """Those that the stages of 0.1 did not have."""
    if layout.STATES.as_posix() in stage.outs and not (root / layout.STATES).exists():
        from branchwise.verifiers.store import write_states

        write_states(root / layout.STATES, [])
    lineage = layout.lineage_of(stage.name)
    if lineage.as_posix() in stage.outs and not (root / lineage).exists():
        folders = [out for out in stage.outs if (root / out).is_dir()]
        inside = (file for out in folders for file in (root / out).rglob(layout.OLD_LINEAGE))
        blank = {"format_version": 1, "stage": stage.name, "data": {}, "models": {}, "code": {}}
        record = next((read_versioned(file, 1) for file in inside), blank)
        write_json(root / lineage, record | {"artifacts": folders})
