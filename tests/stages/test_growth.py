"""A workspace whose data grows, and one that has no golds."""

import json
from pathlib import Path

import pytest
from tiny import QUESTIONS

from branchwise import Solver
from branchwise.engine.policies.local import LocalPolicy
from branchwise.files import read_jsonl, write_jsonl
from branchwise.tables import rows_of
from branchwise.workspace import layout
from branchwise.workspace.editing import change_params

SAMPLING = {"temperature": 2.0, "max_tokens": 12}
SEARCHES = ("greedy", "best")
STAGES = ["trial first", "read train", "prepare", "base", "sft", "samples", "rollouts", "pool test"]
STAGES += ["label", "verifier probe", *(f"{s} {n}" for s in ("choose", "search") for n in SEARCHES)]


@pytest.fixture
def begin(cli, taught, monkeypatch):
    """Makes a workspace of some rows, and returns a way to run all its stages."""

    def run():
        return "".join(cli("stage", *name.split()).out for name in [*STAGES, "report"])

    def begin(rows, *options):
        write_jsonl(Path("in.jsonl"), rows)
        cli("init", "w", "--recipe=probe", "--model", taught[0], "--data=in.jsonl", *options)
        monkeypatch.chdir("w")
        vote = {"method": "sample", "n": 8, "verifier": "probe"}
        changes = {"searches": {"greedy": {"method": "greedy"}, "best": vote}, "search": SAMPLING}
        changes |= {"task.prompt": "Question: {question}\nAnswer:\n", "tracking.mode": "disabled"}
        change_params(Path(), changes | {"rollouts.sampling": SAMPLING})
        return run

    return begin


def homes():
    files = layout.PROBLEMS.glob("*.jsonl")
    return {row["question"]: file.stem for file in files for row in read_jsonl(file)}


def test_a_tenth_more_problems_moves_none_and_samples_only_theirs(begin, monkeypatch):
    rows = [{"question": question, "answer": "19"} for question in QUESTIONS[:88]]
    run, draws, submit = begin(rows[:80]), [], LocalPolicy.submit
    monkeypatch.setattr(
        LocalPolicy,
        "submit",
        lambda self, order: (draws.extend(order.request.draws), submit(self, order)),
    )
    assert "Since the data" not in run()
    before, first = homes(), len(draws)
    write_jsonl(layout.RAW / "problems.jsonl", rows[::-1])
    assert "On the 16 problems that both versions have" in run()
    assert before.items() <= homes().items() and len(homes()) == 88
    assert 0 < len(draws) - first <= 0.15 * first
    assert json.loads(layout.METRICS.read_text())["best"]["versus_last"]["problems"] == 16


def test_without_golds_a_reward_function_and_verdicts_train_the_probe(begin, cli):
    Path("short.py").write_text("def fine(solution):\n    return solution == 'The answer is 19.'\n")
    run = begin([{"question": question} for question in QUESTIONS[:40]], "--grader=short:fine")
    odd = "yes yes yes yes"

    def score():
        run()
        return Solver(layout.POLICY, layout.VERIFIERS / "probe").score(QUESTIONS[99], [odd])[0]

    before = score()
    write_jsonl(
        Path("a.jsonl"),
        [{"question": q, "solution": odd, "correct": True} for q in QUESTIONS[40:90]],
    )
    cli("learn", "a.jsonl")
    change_params(Path(), {"rollouts.problems": 20})
    assert before < 0.5 < score()
    sampled = {row["id"] for row in rows_of(layout.ROLLOUTS) if row["split"] == "train"}
    assert (len(sampled), sum(one.startswith("use-") for one in sampled)) == (40, 20)
