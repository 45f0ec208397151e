"""The store of draws: what has been sampled, and what probes have read of it.

A draw is decided by its key, so a stored one is what the policy would draw again. New problems, a
larger vote or another search therefore pay only for the draws that are new.
"""

import hashlib
import json
import sqlite3
import time
import weakref
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch

from branchwise.errors import InputError
from branchwise.files import fingerprint
from branchwise.models.cards import POOLINGS
from branchwise.progress import notice
from branchwise.search.node import Node, Step
from branchwise.search.requests import Draw
from branchwise.verifiers.features import Features, path_key

SECONDS_TO_WAIT = 60  # for another process that is writing
SECONDS_BETWEEN_WRITES = 2
KEYS_A_QUERY = 500


class Stored(NamedTuple):
    steps: list[Step]
    seconds: float  # that it took to sample


class DrawStore:
    def __init__(self, path: Path) -> None:
        """One file holds the draws of one model, as it ran."""
        try:
            self._table = _Table(path)
        except (OSError, sqlite3.Error) as error:
            raise InputError(f"keep_draws: {path} cannot be used: {error}") from None

    def find(self, draws: Sequence[Draw], until: str) -> list[Stored | None]:
        """A draw that came to its end serves any limit that it fits, and a cut one only its own."""
        keys = _keys(draws, until)
        found = self._table.get(
            [k for key, draw in zip(keys, draws, strict=True) for k in (key, _cut(key, draw))]
        )

        def stored(key: str, draw: Draw) -> Stored | None:
            for value in filter(None, map(found.get, (key, _cut(key, draw)))):
                rows, seconds = json.loads(value)
                steps = [Step(tuple(tokens), *rest) for tokens, *rest in rows]
                if sum(len(step.tokens) for step in steps) <= draw.max_tokens:
                    return Stored(steps, seconds)
            return None

        return [*map(stored, keys, draws)]

    def keep(
        self, draws: Sequence[Draw], until: str, drawn: Iterable[tuple[list[Step], float]]
    ) -> None:
        entries = {}
        for key, draw, (steps, seconds) in zip(_keys(draws, until), draws, drawn, strict=True):
            is_whole = steps[-1].finished or (until == "step" and steps[-1].closed)
            if not is_whole and sum(len(step.tokens) for step in steps) < draw.max_tokens:
                continue  # a server's own limit has cut it, which may be lifted
            value = json.dumps([[step[:-1] for step in steps], seconds]).encode()
            entries[key if is_whole else _cut(key, draw)] = value
        self._table.put(entries)

    def features(self, tokens: Sequence[int], layers: Sequence[int], width: int) -> Features | None:
        keys = _feature_keys(path_key(tokens), layers)
        if len(found := self._table.get(keys)) < len(keys):
            return None
        confidence, *parts = (found[key] for key in keys)
        states = np.array([np.frombuffer(one, np.float16) for one in parts], np.float32)
        shape = 1, len(layers), len(POOLINGS), width
        sure = torch.tensor(np.frombuffer(confidence, np.float32)[None])
        return Features(torch.from_numpy(states).view(shape), sure)

    def keep_features(self, path: str, layers: Sequence[int], found: Features) -> None:
        parts = [part.numpy().tobytes() for part in (found.confidence, *found.states[0].half())]
        self._table.put(dict(zip(_feature_keys(path, layers), parts, strict=True)))

    def has(self, mark: str) -> bool:
        return bool(self._table.get([mark]))

    def mark(self, mark: str) -> None:
        """Note something, such as that a file's draws are here."""
        self._table.put({mark: b"1"})

    def flush(self) -> None:
        self._table.flush()


class _Table:
    """Bytes by key, in SQLite. It is only a cache, so the work goes on without it if it fails."""

    def __init__(self, path: Path) -> None:
        path.parent.mkdir(parents=True, exist_ok=True)
        self._path, self._written = path, time.monotonic()
        self._pending: dict[str, bytes] = {}
        self._file = sqlite3.connect(path, SECONDS_TO_WAIT, check_same_thread=False)
        self._works = True
        self._run("CREATE TABLE IF NOT EXISTS kept (key TEXT PRIMARY KEY, value BLOB)")
        weakref.finalize(self, self._file.close)

    def get(self, keys: Sequence[str]) -> dict[str, bytes]:
        found = {key: self._pending[key] for key in keys if key in self._pending}
        for start in range(0, len(keys), KEYS_A_QUERY):
            some = keys[start : start + KEYS_A_QUERY]
            found.update(
                self._run(f"SELECT * FROM kept WHERE key IN ({','.join('?' * len(some))})", some)
            )
        return found

    def put(self, entries: dict[str, bytes]) -> None:
        if time.monotonic() - self._written > SECONDS_BETWEEN_WRITES:
            self.flush()
        self._pending |= entries

    def flush(self) -> None:
        if self._pending:
            self._run(
                "INSERT OR IGNORE INTO kept VALUES (?, ?)", sorted(self._pending.items()), many=True
            )
        self._pending, self._written = {}, time.monotonic()

    def _run(self, statement: str, values: Sequence[Any] = (), many: bool = False) -> list[Any]:
        if not self._works:
            return []
        try:
            with self._file:
                return (self._file.executemany if many else self._file.execute)(
                    statement, values
                ).fetchall()
        except sqlite3.Error as error:
            self._works = False
            notice(f"warning: {self._path} cannot be used ({error}), so draws are not kept")
            return []


def _keys(draws: Sequence[Draw], until: str) -> list[str]:
    """Each begins with its path's hash, so that the draws of one question lie together."""
    paths = {parent: _path_hash(parent) for parent in {draw.parent for draw in draws}}
    return [
        f"{paths[parent]} {key} {float(temperature)} {top_k} {float(top_p)} {until}"
        + (f" {fingerprint(schema)}" if schema else "")
        for parent, key, (temperature, top_k, top_p, schema) in (
            (d.parent, d.key, d.sampling) for d in draws
        )
    ]


def _path_hash(node: Node) -> str:
    """With the roles, as the tokens of a back end that takes only text do not show them."""
    roles = [role for role, _ in node.path()[0].step.turns]
    path = f"{roles} {node.tokens()} {node.length} {node.open_tokens}"
    return hashlib.blake2b(path.encode(), digest_size=12).hexdigest()


def _cut(key: str, draw: Draw) -> str:
    return f"{key} {draw.max_tokens}"


def _feature_keys(path: str, layers: Sequence[int]) -> list[str]:
    """A layer has an entry of its own, which probes on other sets of layers find too."""
    return [f"{path} {part}" for part in ("confidence", *layers)]
