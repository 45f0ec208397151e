"""A fine-tuned verifier beside a probe, on the same few rollouts. Run it in a finished workspace.

python /path/to/benchmarks/finetuned.py [--start MODEL] [--train 30] [--test 30]

`--start` needs the policy's tokenizer. It is not shown the prompt's worked examples, which would be
most of its work and tell it nothing.
"""

import argparse
import tempfile
import time
from collections.abc import Callable, Sequence
from pathlib import Path

from branchwise.data import pools
from branchwise.data.outcomes import Outcomes
from branchwise.files import Row
from branchwise.models.cards import VerifierCard
from branchwise.reports.diagnostics import ranking_quality
from branchwise.runtime.process import tune_process
from branchwise.solver.solver import Solver
from branchwise.tables import load_table
from branchwise.tasks.format import Codec
from branchwise.tasks.store import load_problems
from branchwise.training.probe import FittedProbe, PolicyStates, fit_probe
from branchwise.training.settings import VerifierSettings
from branchwise.training.verifier import fit, new_verifier, score_rollouts
from branchwise.verifiers.probe import Probe
from branchwise.verifiers.store import StateStore
from branchwise.workspace import layout
from branchwise.workspace.params import Params

FINE_TUNING = {"loss": "cross-entropy", "ranking": 1, "kind": "outcome", "batch_size": 8}
FINE_TUNING |= {"learning_rate": 5e-5, "head_learning_rate": 2e-3}


def first_mixed(rows: Sequence[Row], count: int) -> list[Row]:
    """The finished rollouts of the first problems that have both right and wrong ones."""
    by_question: dict[str, list[Row]] = {}
    for row in filter(lambda row: row["finished"], rows):
        by_question.setdefault(row["question"], []).append(row)
    mixed = [own for own in by_question.values() if len({row["label"] for row in own}) > 1]
    return [row for own in mixed[:count] for row in own]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--start", type=Path, default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--train", type=int, default=30, help="problems")
    parser.add_argument("--test", type=int, default=30, help="problems")
    arguments = parser.parse_args()
    tune_process()
    params, solver = Params.load(), Solver(layout.POLICY)
    (runner,), codec = solver.engine.policy.runners, solver.engine.policy.codec

    labels, pool = load_table(layout.LABELS), layout.POOLS / "test"
    train = first_mixed([row for row in labels if row["split"] == "train"], arguments.train)
    validation = [row for row in labels if row["split"] == "validation"]
    samples = load_table(pool / pools.SAMPLES)
    outcomes = Outcomes(solver.task, params.reward, load_problems(layout.PROBLEMS / "test.jsonl"))
    graded = [row | found for row, found in zip(samples, outcomes.of(samples), strict=True)]
    test = first_mixed(graded, arguments.test)
    print(f"{len(train)} training rollouts, and {len(test)} test rollouts")

    def report(name: str, start: float, score: Callable[[list[Row]], list[Row]]) -> None:
        trained = time.process_time()
        quality = ranking_quality(score(test))
        costs = f"{trained - start:.0f} s to train, {time.process_time() - trained:.0f} s to score"
        print(f"{name}: within-problem AUROC {quality:.3f}; of one core, {costs}", flush=True)

    at_test = PolicyStates(runner, codec, StateStore(pool / pools.STATES))
    folder = layout.VERIFIERS / next(filter(params.is_probe, params.verifiers))
    whole = FittedProbe(Probe.load(folder), at_test)
    report("the workspace's probe", time.process_time(), whole.score_rollouts)

    start, stored = time.process_time(), at_test._replace(store=StateStore(layout.STATES))
    settings = VerifierSettings(backbone="policy", kind="outcome")
    card = VerifierCard.load(folder)
    probe, _ = fit_probe(stored, card, train, validation, settings, params.seed)
    report("a probe on these rollouts", start, FittedProbe(probe, at_test).score_rollouts)

    bare = Codec(codec.format.model_copy(update={"shots": 0}), codec.tokenizer)
    settings = VerifierSettings.parse(FINE_TUNING)
    verifier = new_verifier(arguments.start, layout.POLICY, bare, card.task, settings, params.seed)
    with tempfile.TemporaryDirectory() as scratch:
        start = time.process_time()
        fit(verifier, train, bare, settings, params.seed, Path(scratch))
    report("fine-tuned on them", start, lambda rows: score_rollouts(verifier, rows, bare))


if __name__ == "__main__":
    main()
