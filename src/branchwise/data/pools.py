"""Storing rollouts with their hidden states, for training and as pools that searches replay."""

from collections.abc import Sequence
from pathlib import Path

from branchwise.data.imported import Imported
from branchwise.data.rollouts import Rollouts
from branchwise.files import write_json
from branchwise.tables import write_table
from branchwise.verifiers.store import write_states

FORMAT_VERSION = 1
SAMPLES, STATES, ABOUT = "samples.parquet", "states.parquet", "about.json"


def write_rollouts(drawn: Sequence[Rollouts | Imported], table: Path, states: Path) -> None:
    write_table(table, (row for own in drawn for row in own.rows()))
    write_states(states, (row for own in drawn for row in own.states()))


def write_pool(drawn: Rollouts, folder: Path) -> None:
    write_rollouts([drawn], folder / SAMPLES, folder / STATES)
    write_json(folder / ABOUT, {"format_version": FORMAT_VERSION, "seconds": drawn.seconds()})
