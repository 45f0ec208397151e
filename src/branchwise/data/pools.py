"""Rollouts and pools as the pipeline keeps them: draws and their states, in Parquet.

A stage samples through the store of draws, and writes them out so that DVC can carry them. On
another machine, `fill_store` puts them back.
"""

import itertools
import json
from collections.abc import Iterator, Sequence
from pathlib import Path

from branchwise.data.imported import Imported
from branchwise.data.rollouts import Rollouts
from branchwise.files import Row, fingerprint, read_versioned, write_json
from branchwise.search import keys
from branchwise.search.node import Node, Step
from branchwise.search.requests import Draw, Sampling
from branchwise.solver.solver import Solver
from branchwise.tables import DRAWN, open_table, rows_of, write_table
from branchwise.tasks.format import Codec, Ending
from branchwise.verifiers.store import features_of, write_states

FORMAT_VERSION = 1
SAMPLES, STATES, ABOUT = "samples.parquet", "states.parquet", "about.json"


def write_rollouts(drawn: Sequence[Rollouts | Imported], table: Path, states: Path) -> None:
    how = {own.split: own.drawn for own in drawn if own.drawn}
    write_table(table, (row for own in drawn for row in own.rows()), drawn=how)
    write_states(states, (row for own in drawn for row in own.states()))


def write_pool(drawn: Rollouts, folder: Path) -> None:
    write_rollouts([drawn], folder / SAMPLES, folder / STATES)
    write_json(folder / ABOUT, {"format_version": FORMAT_VERSION, "seconds": drawn.seconds()})


def fill_from_pool(solver: Solver, folder: Path, split: str) -> None:
    seconds = read_versioned(folder / ABOUT, FORMAT_VERSION)["seconds"]
    fill_store(solver, folder / SAMPLES, folder / STATES, split, seconds)


def fill_store(solver: Solver, table: Path, states: Path, split: str, seconds: float = 0.0) -> None:
    """Give the solver's store a table's draws of one split, if the same sampler drew them."""
    with open_table(table) as file:
        drawn = json.loads(file.schema_arrow.metadata.get(DRAWN, "{}")).get(split)
    if not (drawn and (store := solver.store) and drawn["sampler"] == solver.models.identity):
        return
    if store.has(mark := f"{fingerprint(table)} {split}"):
        return

    def rows() -> Iterator[Row]:
        return (row for row in rows_of(table) if row["split"] == split and row["draws"])

    rate = seconds / max(sum(len(row["tokens"]) * len(row["draws"]) for row in rows()), 1)
    sampling = Sampling(*(drawn.get(key) for key in Sampling._fields))
    for question, own in itertools.groupby(rows(), lambda row: row["question"]):
        root = Node(
            solver.pose(question), keys.branch(keys.problem_key(drawn["seed"], question), 0)
        )
        for row in own:
            length = len(row["tokens"])
            draws = [Draw(root, keys.branch(root.key, n), length, sampling) for n in row["draws"]]
            stored = _steps(row, solver.engine.policy.codec), rate * length
            store.keep(draws, "solution", [stored] * len(draws))
    for row in rows_of(states):
        store.keep_features(row["path"], row["layers"], features_of(row))
    store.mark(mark)
    store.flush()


def _steps(row: Row, codec: Codec) -> list[Step]:
    steps = []
    for (start, end), logprob in zip(
        itertools.pairwise([0, *row["step_ends"]]), row["logprobs"], strict=True
    ):
        tokens, ending = tuple(row["tokens"][start:end]), codec.ending(row["tokens"][:end], start)
        closed, finished = ending is not Ending.OPEN, ending is Ending.SOLUTION
        steps.append(Step(tokens, codec.text(tokens), logprob, closed, finished))
    return steps
