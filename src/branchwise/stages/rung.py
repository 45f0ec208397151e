"""Train the model a little further, and keep the result if validation supports it."""

import math
import shutil
from pathlib import Path

from branchwise.files import Row, atomic, write_json, write_jsonl
from branchwise.progress import notice
from branchwise.reports.metrics import showing_in
from branchwise.solver.choosing import Showing, choose
from branchwise.solver.resuming import solve_resumably
from branchwise.stages.rung_training import Climb, plan_lesson
from branchwise.stages.runtime import StageRun
from branchwise.tasks.store import load_problems
from branchwise.workspace import layout, rungs, timing
from branchwise.workspace.editing import change_params
from branchwise.workspace.params import Params
from branchwise.workspace.solving import stage_solver
from branchwise.workspace.timing import Pace, Splits

GREEDY = {"method": "greedy"}
# Reasoning gains from a vote, and bare answers hardly do. So they have to beat a small one.
SMALL_VOTE = {"method": "sample", "n": 4}
GREEDY_BATCH = 64
# Samples of a problem share their beginnings, so greedy decoding's pace would overrate their cost.
TIMED_VOTE, TIMED_SHARE = {"method": "sample", "n": 8}, 0.25  # of the validation problems


def validate(
    params: Params, policy: Path, search: Row, scratch: Path, label: str, share: float = 1
) -> Row:
    settings = params.rollouts.sampling | search
    if search == GREEDY:
        settings["batch"] = max(settings.get("batch", 0), GREEDY_BATCH)
    solver = stage_solver(params, policy, settings, params.seed, "validation")
    problems = load_problems(layout.VALIDATION)
    problems = problems[: math.ceil(share * len(problems))]
    journal = solve_resumably(solver, problems, scratch / label, f"{label} on validation")
    solver.close()
    rows, seconds = [entry["row"] for entry in journal], sum(e["seconds"] for e in journal)
    return showing_in(rows)._asdict() | {"pace": Pace.of(rows, seconds)}


def showing_of(validated: Row) -> Showing:
    return Showing(*(validated[key] for key in Showing._fields))


def judge(climb: Climb, record: Row, untouched: Row) -> Row:
    """Whether the new model replaces the one that is kept, and whether to go on from it."""
    kept, start = rungs.last_kept(climb.earlier), record["start"]
    new, old, before = (
        showing_of(one["validation"] if one else untouched)
        for one in (record, climb.earlier.get(kept or ""), climb.earlier.get(start or ""))
    )
    was_direct = bool(kept and climb.earlier[kept]["direct"])
    if kept and record["direct"] == was_direct:
        wins = choose({"new": Showing(new.score), "old": Showing(old.score)}) == "new"
    else:
        wins = choose({"old": old, "new": new}) == "new"
    rival = f"'{kept}'" if kept else "the untouched model"
    if wins and record["learned"] == "answers" and not was_direct and new.score < 1:
        vote = validate(climb.params, rungs.policy_of(kept), SMALL_VOTE, climb.scratch, "vote")
        if vote["score"] > new.score:
            wins, old, rival = False, showing_of(vote), f"a vote of {SMALL_VOTE['n']} by {rival}"
    return {
        "kept": wins,
        "why": f"it solves {new.score:.1%} on validation, and {rival} {old.score:.1%}",
        "helped": new.score > before.score,
        "harmed": before.clearly_beats(new),
    }


def sizes_after(climb: Climb, record: Row, best: Row, so_far: float, splits: Splits) -> Row:
    """Of what follows the last rung. `best` is the validation of the model that is kept."""
    params, pace = climb.params, Pace(*best["pace"])
    if best["score"] == 1:  # no search could then be chosen
        return timing.after_rungs(params, 3600 * params.hours, pace, splits)
    policy = climb.trained if record["kept"] else rungs.policy_of(rungs.last_kept(climb.earlier))
    timed = validate(params, policy, TIMED_VOTE, climb.scratch, "timing", TIMED_SHARE)
    return timing.after_rungs(params, so_far + climb.clock(), Pace(*timed["pace"]), splits)


def main(run: StageRun) -> None:
    params, name, names = run.params, run.entry, [*run.params.rungs]
    splits = Splits(*(len(load_problems(file)) for file in (layout.TRAIN, layout.VALIDATION)))
    before = {one: params.rungs[one] for one in names[: names.index(name)]}
    earlier, so_far = rungs.records(before), timing.spent(before)
    record: Row = {"format_version": rungs.FORMAT_VERSION, "kept": False}
    with run.resumable() as scratch, atomic(layout.RUNGS / name) as folder:
        folder.mkdir(exist_ok=True)
        if not earlier:
            record["untouched"] = validate(params, layout.BASE, GREEDY, scratch, "untouched")
        untouched = [*earlier.values(), record][0]["untouched"]
        kept = rungs.last_kept(earlier)
        best = earlier[kept]["validation"] if kept else untouched
        pace = Pace(*best["pace"])
        seconds = timing.rung_seconds(params, name, so_far, pace, splits)
        seconds -= splits.validation * pace.seconds([1])
        climb = Climb(run, earlier, scratch, seconds)
        lesson = plan_lesson(climb)
        record |= {"why": lesson} if isinstance(lesson, str) else climb.learn(lesson)
        if record.get("steps"):
            record["validation"] = validate(params, climb.trained, GREEDY, scratch, name)
            record |= judge(climb, record, untouched)
            shutil.copytree(climb.trained, folder / rungs.ADAPTER)
        if climb.found:
            write_jsonl(folder / rungs.FOUND, climb.found)
        sizes: Row = {f"rungs.{name}.{key}": size for key, size in climb.sizes.items()}
        if name == names[-1] and timing.rollouts_are_open(params):
            best = record["validation"] if record["kept"] else best
            sizes |= sizes_after(climb, record, best, so_far, splits)
        record["took"] = climb.clock()
        write_json(folder / rungs.RECORD, record)

    verdict = "kept" if record["kept"] else "not kept" if record.get("steps") else "skipped"
    notice(f"rung '{name}' is {verdict}: {record['why']}")
    change_params(Path(), sizes)
