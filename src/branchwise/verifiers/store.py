"""Paths' features as the pipeline stores them, so that no probe has to run the policy again."""

import base64
import functools
import itertools
from collections.abc import Iterable, Sequence
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import torch

from branchwise.files import Row, atomic
from branchwise.models.cards import POOLINGS
from branchwise.tables import open_table
from branchwise.verifiers.features import Features, path_key

ROWS_A_GROUP = 256  # are read together
SCHEMA = pa.schema(
    {
        "path": pa.string(),
        "layers": pa.list_(pa.int32()),
        "states": pa.binary(),  # float16: (layers, POOLINGS, hidden size)
        "confidence": pa.list_(pa.float32()),
    },
    metadata={"format_version": "1"},
)


def state_rows(paths: Sequence[Sequence[int]], layers: Sequence[int], found: Features) -> list[Row]:
    """In a form that a journal can hold."""
    return [
        {
            "path": path_key(tokens),
            "layers": list(layers),
            "states": base64.b64encode(states.half().numpy().tobytes()).decode(),
            "confidence": confidence.tolist(),
        }
        for tokens, states, confidence in zip(paths, *found, strict=True)
    ]


def write_states(path: Path, rows: Iterable[Row]) -> None:
    decoded = (row | {"states": base64.b64decode(row["states"])} for row in rows)
    with atomic(path) as draft, pq.ParquetWriter(draft, SCHEMA, use_dictionary=False) as writer:
        while group := list(itertools.islice(decoded, ROWS_A_GROUP)):
            writer.write_table(pa.Table.from_pylist(group, SCHEMA))


class StateStore:
    """Only an index and the latest few groups of rows are in memory."""

    def __init__(self, path: Path) -> None:
        file = open_table(path)
        self._group = functools.lru_cache(maxsize=16)(
            lambda number: file.read_row_group(number).to_pylist()
        )
        self._places = {
            key: (group, row)
            for group in range(file.num_row_groups)
            for row, key in enumerate(file.read_row_group(group, ["path"])["path"].to_pylist())
        }

    def find(self, tokens: Sequence[int], layers: Sequence[int]) -> Features | None:
        if (place := self._places.get(path_key(tokens))) is None:
            return None
        row = self._group(place[0])[place[1]]
        if not {*layers} <= {*row["layers"]}:
            return None
        states, confidence = features_of(row)
        return Features(states[:, [row["layers"].index(layer) for layer in layers]], confidence)


def features_of(row: Row) -> Features:
    states = np.frombuffer(row["states"], np.float16).reshape(
        1, len(row["layers"]), len(POOLINGS), -1
    )
    return Features(torch.from_numpy(states.astype(np.float32)), torch.tensor([row["confidence"]]))
