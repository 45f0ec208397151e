"""A file of the draws that searches have made, and of what their probes have read.

A draw is decided by its key, and searches that differ only in how they choose make many of the same
draws. So a comparison of them needs to pay for each draw only once.
"""

import json
import sqlite3
from collections.abc import Sequence
from importlib.metadata import version
from pathlib import Path

import numpy as np
import torch

from branchwise.errors import InputError
from branchwise.files import fingerprint
from branchwise.models.cards import POOLS
from branchwise.search.node import Step
from branchwise.search.requests import Draw
from branchwise.verifiers.features import Features
from branchwise.verifiers.store import path_key

SECONDS_TO_WAIT = 60  # for another process that is writing


class Kept:
    def __init__(self, folder: Path, *identity: object) -> None:
        """`identity` is all that a draw depends on, apart from the draw itself."""
        path = folder / f"{fingerprint(version('branchwise'), *identity)}.sqlite"
        try:
            folder.mkdir(parents=True, exist_ok=True)
            self._file = sqlite3.connect(path, SECONDS_TO_WAIT, check_same_thread=False)
            self._file.executescript(
                "PRAGMA synchronous = NORMAL;"
                "CREATE TABLE IF NOT EXISTS kept (key TEXT PRIMARY KEY, value BLOB)"
            )
        except (OSError, sqlite3.Error) as error:
            raise InputError(f"keep_draws: {path} cannot be used: {error}") from None

    def steps(self, draw: Draw, until: str) -> list[Step]:
        """Empty unless this very draw has been made."""
        stored = json.loads(self._get(_draw_key(draw, until)) or "[]")
        return [Step(tuple(tokens), *rest) for tokens, *rest in stored]

    def keep_steps(self, draws: Sequence[Draw], until: str, drawn: Sequence[list[Step]]) -> None:
        pairs = zip(draws, ([step[:-1] for step in steps] for steps in drawn), strict=True)
        self._put({_draw_key(draw, until): json.dumps(own).encode() for draw, own in pairs})

    def find(self, tokens: Sequence[int], layers: Sequence[int]) -> Features | None:
        stored = [value for key in _feature_keys(tokens, layers) if (value := self._get(key))]
        if len(stored) <= len(layers):
            return None
        states = np.array([np.frombuffer(one, np.float16) for one in stored[1:]], np.float32)
        shape = 1, len(layers), len(POOLS), states.shape[-1] // len(POOLS)
        confidence = np.frombuffer(stored[0], np.float32)[None]
        return Features(torch.from_numpy(states).view(shape), torch.tensor(confidence))

    def keep_features(
        self, paths: Sequence[Sequence[int]], layers: Sequence[int], found: Sequence[Features]
    ) -> None:
        entries: dict[str, bytes] = {}
        for tokens, (states, confidence) in zip(paths, found, strict=True):
            parts = [part.numpy().tobytes() for part in (confidence, *states[0].half())]
            entries |= zip(_feature_keys(tokens, layers), parts, strict=True)
        self._put(entries)

    def _get(self, key: str) -> bytes | None:
        rows = self._file.execute("SELECT value FROM kept WHERE key = ?", [key]).fetchall()
        return rows[0][0] if rows else None

    def _put(self, entries: dict[str, bytes]) -> None:
        with self._file:
            self._file.executemany("INSERT OR IGNORE INTO kept VALUES (?, ?)", entries.items())


def _draw_key(draw: Draw, until: str) -> str:
    parent = draw.parent
    where = f"{path_key(parent.tokens())} {parent.length} {parent.open_tokens}"
    return f"{where} {draw.key} {draw.max_tokens} {[*draw.sampling]} {until}"


def _feature_keys(tokens: Sequence[int], layers: Sequence[int]) -> list[str]:
    """A layer has an entry of its own, which probes on other sets of layers find too."""
    path = path_key(tokens)
    return [f"{path} {part}" for part in ("confidence", *layers)]
