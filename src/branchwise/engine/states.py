"""Reading paths' features from the states that the policy computed as it sampled them."""

import itertools
from collections.abc import Sequence
from typing import TYPE_CHECKING, NamedTuple, Self

import torch

from branchwise.engine.draw_store import DrawStore
from branchwise.engine.runner import Runner
from branchwise.engine.trie import Cursor, Meter
from branchwise.errors import InputError
from branchwise.models.loading import any_shape_attention, text_config
from branchwise.search.node import Node
from branchwise.verifiers.features import Features, path_key, pooled

if TYPE_CHECKING:  # Arrow would take 40 MB of every search
    from branchwise.verifiers.store import StateStore

MIDDLE = (5 / 8, 6 / 8, 7 / 8)  # of the depth: above it, layers mostly spell out the next token


def probed_layers(wanted: Sequence[int] | str, depth: int) -> tuple[int, ...]:
    """Layers count from 1. `auto` stands for those that usually tell most."""
    if isinstance(wanted, str):
        return tuple(sorted({max(1, round(share * depth)) for share in MIDDLE}))
    if max(wanted, default=0) > depth:
        raise InputError(f"layers: the policy has {depth} layers, and so no layer {max(wanted)}")
    return tuple(sorted({*wanted}))


class TokenPath(NamedTuple):
    tokens: list[int]  # the prompt, and then the solution so far
    prompt: int  # how many of them are the prompt
    closed: bool  # whether the last one ends a step
    meter: Meter

    @classmethod
    def of(cls, node: Node, meter: Meter) -> Self:
        tokens = node.tokens()
        return cls(tokens, len(tokens) - node.length, node.length > 0 and node.step.closed, meter)


class StateReader:
    def __init__(self, runner: Runner, layers: Sequence[int]) -> None:
        runner.tap(layers)
        self.runner, self.layers = runner, tuple(layers)
        self.store: StateStore | None = None  # the features of the rollouts, for training
        self._kept: DrawStore | None = None  # for searches, which add to it
        self._computed, self._width = self.layers, text_config(runner.model).hidden_size

    def keep_in(self, kept: DrawStore) -> None:
        """With the usual layers too, which another search's probe is likely to read."""
        usual = probed_layers("auto", text_config(self.runner.model).num_hidden_layers)
        self._kept, self._computed = kept, (*sorted({*self.layers, *usual}),) if self.layers else ()
        self.runner.tap(self._computed)

    @torch.inference_mode()
    @any_shape_attention()
    def read(self, paths: Sequence[TokenPath]) -> Features:
        """On the CPU."""
        found = [self._known(path) for path in paths]
        missing = [path for path, known in zip(paths, found, strict=True) if not known]
        # The token that closes a step says nothing new, and sampling has not forwarded it.
        cursors = [Cursor(p.tokens[:-1] if p.closed else p.tokens, p.meter) for p in missing]
        traces = self.runner.traces(cursors, [p.prompt - 1 for p in missing], self._computed)
        solutions = (path.tokens[path.prompt :] for path in missing)
        computed: list[Features] = []
        for trace in traces:
            batch = pooled(trace, [*itertools.islice(solutions, len(trace.lengths))])
            computed += map(Features, *(part.cpu().split(1) for part in batch))
        if self.runner.int8:  # its states repeat exactly, and so can equal the stored ones
            computed = [Features(states.half().float(), rest) for states, rest in computed]
        if self._kept and missing:
            for path, found_now in zip(missing, computed, strict=True):
                self._kept.keep_features(path_key(path.tokens), self._computed, found_now)
            own = [self._computed.index(layer) for layer in self.layers]
            # Rounded, as a replay has them.
            computed = [Features(states[:, own].half().float(), rest) for states, rest in computed]
        new = iter(computed)
        return Features.joined([known or next(new) for known in found])

    def _known(self, path: TokenPath) -> Features | None:
        if self.store:
            return self.store.find(path.tokens, self.layers)
        return self._kept.features(path.tokens, self.layers, self._width) if self._kept else None
