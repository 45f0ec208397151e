"""Workspaces with made-up results, whose truth is known."""

import random
from dataclasses import asdict
from statistics import fmean

from branchwise.files import write_json
from branchwise.journal import Journal
from branchwise.reports.diagnostics import diagnose
from branchwise.reports.runs import save_curves, save_run
from branchwise.search.settings import SearchSettings
from branchwise.solver.results import Tokens
from branchwise.workspace import layout
from branchwise.workspace.create import init
from branchwise.workspace.editing import change_params
from branchwise.workspace.run_plan import evaluations

PROBLEMS, TOKENS = 120, 50  # the second is for one solution
SEARCHES = {
    "greedy": {"method": "greedy"},
    "majority": {"method": "sample", "n": 5},
    "weighted": {"method": "sample", "n": 5, "verifier": "value"},
}


def workspace(folder, **changes):
    init(folder, "custom")
    return change_params(folder, {"searches": SEARCHES, "recommended": "weighted"} | changes)


def store(root, params, name, problems, status="ok", **validation):
    """Each problem is a list of (answer, score), and the right answer is "1"."""
    evaluation = evaluations(params)[name]
    settings, journal = evaluation.settings, Journal(root / "journals" / name, "")
    for index, samples in enumerate(problems):
        votes = {a: sum(1 if s is None else s for b, s in samples if a == b) for a, _ in samples}
        answer = max(votes, key=votes.get)
        candidates = [
            {"solution": f"First.\nSo {a}.", "answer": a, "score": s, "correct": a == "1"}
            for a, s in samples
        ]
        failure = None if answer == "1" else "outvoted" if "1" in votes else "unsampled"
        row = {
            "id": str(index),
            "question": f"Problem {index}?",
            "solution": f"First.\nSo {answer}.",
        }
        row |= {"answer": answer, "correct": answer == "1", "candidates": candidates}
        row |= {"failure": failure, "status": status if failure else "ok"}
        row["tokens"] = asdict(Tokens(TOKENS * len(samples)))
        journal.add(index, {"row": row, "seconds": 0.1 * len(samples), "siblings": None})
    verifiers = [f"models/verifiers/{settings['verifier']}"] if "verifier" in settings else []
    about = {"method": settings["method"], "settings": {"verifier": verifiers}, "seeds": [0]}
    about["split"] = settings.get("split", "test")
    if about["split"] == "test":  # validation agrees with it
        about["validation"] = {"score": fmean(entry["row"]["correct"] for entry in journal)}
        about["validation"] |= validation
    save_run(root / evaluation.folder, about, {0: journal}, str.__eq__, False)
    if settings["method"] == "sample":
        save_curves(root / evaluation.folder, {0: journal}, str.__eq__, SearchSettings(), (0, 1))


def store_pool(root, params, chance, score, seed=0):
    """Runs on one pool. `chance` is of a right sample, by problem, and `score` is the verifier."""
    rng = random.Random(seed)
    pool = [
        ["1" if rng.random() < chance(number) else rng.choice("234") for _ in range(5)]
        for number in range(PROBLEMS)
    ]
    scored = [[(answer, score(answer == "1", rng)) for answer in answers] for answers in pool]
    store(root, params, "greedy", [[(answers[0], None)] for answers in pool])
    store(root, params, "majority", [[(a, None) for a in answers] for answers in pool])
    store(root, params, "weighted", scored)
    rollouts = [
        {"question": str(number), "label": int(answer == "1"), "steps": [0], "scores": [0.5, value]}
        for number, samples in enumerate(scored)
        for answer, value in samples
    ]
    write_json(root / layout.DIAGNOSTICS / "verifier-value.json", diagnose(rollouts, [], None))


def perfect(right, rng):
    return 0.99 if right else 0.01


def useless(right, rng):
    return rng.uniform(0.45, 0.55)
