"""How the engine runs a model, and the plain way to do it: a full forward pass, with no cache."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

import torch

from branchwise.engine.trie import Cursor
from branchwise.models.loading import context_length, text_config
from branchwise.verifiers.features import Forecast, Trace

TOKENS_A_FORWARD = 2048
FORECASTS_AT_ONCE = 256  # each takes a row of logits


class Runner:
    """The reference that the cached path is tested against."""

    def __init__(self, model: Any, int8: bool = False) -> None:
        self.model = model
        self.int8 = int8
        self.device = model.device
        self.context = context_length(model)
        # The sequences that may yet be continued, the most needed first.
        self.live: Callable[[], Iterable[Sequence[int]]] = tuple
        self.reads_paths = True  # False if its sequences are not in the policy's tokens
        self.tapped = False  # whether finished paths are read, and so worth keeping
        self.overflowed = False  # whether the last call's sequences did not fit in memory together
        self.crowded = False  # whether live sequences were evicted; the scheduler resets it

    def hidden(self, cursors: Sequence[Cursor], last: int = 1) -> torch.Tensor:
        """(cursors, last, hidden size): the final hidden states of each sequence's last tokens."""
        backbone = self.model.base_model
        return self._forward(
            cursors, lambda ids: backbone(ids, use_cache=False).last_hidden_state[:, -last:]
        )

    def logits(self, cursors: Sequence[Cursor], last: int = 1) -> torch.Tensor:
        """(cursors, last, vocabulary), in float32."""
        return self._forward(
            cursors,
            lambda ids: self.model(ids, use_cache=False, logits_to_keep=last).logits[:, -last:],
        ).float()

    def prefill(self, cursor: Cursor) -> None:
        """Cache a sequence, where there is a cache."""

    def knows(self, cursor: Cursor) -> bool:
        """Whether a sequence's logits need no forward pass."""
        return False

    def do_without(self, fast_path: str) -> None:
        """Never take that path, where there are any."""

    def tap(self, layers: Sequence[int]) -> None:
        """From now on, keep what `traces` will need of these layers."""

    def traces(
        self, cursors: Sequence[Cursor], starts: Sequence[int], layers: Sequence[int]
    ) -> Iterator[Trace]:
        """What the model computes along each sequence, from its `start` on, in batches."""
        for cursor, start in zip(cursors, starts, strict=True):
            cursor.meter.tokens += len(cursor.tokens)
            ids, count = (
                torch.tensor([cursor.tokens], device=self.device),
                len(cursor.tokens) - start,
            )
            with self._watching(layers) as seen:
                logits = self.model(ids, use_cache=False, logits_to_keep=count).logits[0, -count:]
            forecast = Forecast(*(part[None] for part in Forecast.of(logits.float())))
            yield Trace(self._stacked(seen, len(ids[0]))[None, start:], forecast, [count])

    @contextmanager
    def _watching(self, layers: Sequence[int]) -> Iterator[list[torch.Tensor]]:
        """A list that a forward pass of one row fills with these layers' outputs, in order."""
        seen: list[torch.Tensor] = []

        def keep(module: Any, inputs: Any, output: Any) -> None:
            seen.append((output[0] if isinstance(output, tuple) else output)[0].to(self.device))

        with ExitStack() as hooks:
            for layer in layers:
                hooks.enter_context(self._blocks[layer - 1].register_forward_hook(keep))
            yield seen

    def _stacked(self, seen: list[torch.Tensor], count: int) -> torch.Tensor:
        """Of unit size, as a few tokens' states are thousands of times as large as the rest."""
        size = text_config(self.model).hidden_size
        if not seen:
            return torch.empty(count, 0, size, device=self.device)
        return torch.rms_norm(torch.stack(seen, dim=1).float(), [size])

    @property
    def _blocks(self) -> torch.nn.ModuleList:
        depth = text_config(self.model).num_hidden_layers
        decoder = getattr(self.model.base_model, "language_model", self.model)
        lists = (m for m in decoder.modules() if isinstance(m, torch.nn.ModuleList))
        return next(blocks for blocks in lists if len(blocks) == depth)

    def adopt(self, model: Any) -> None:
        """Run this model of the same shape from now on. It is the runner's to change."""
        self.model = model
        self.clear()

    def clear(self) -> None:
        """Forget whatever is cached."""

    def _forward(
        self, cursors: Sequence[Cursor], forward: Callable[[torch.Tensor], torch.Tensor]
    ) -> torch.Tensor:
        # Only sequences of one length share a batch, so there is no padding to get wrong.
        by_length = defaultdict(list)
        for row, cursor in enumerate(cursors):
            by_length[len(cursor.tokens)].append(row)
            cursor.meter.tokens += len(cursor.tokens)
        outputs: dict[int, torch.Tensor] = {}
        for length, rows in by_length.items():
            size = max(1, TOKENS_A_FORWARD // length)
            for start in range(0, len(rows), size):
                batch = rows[start : start + size]
                ids = torch.tensor([cursors[row].tokens for row in batch], device=self.device)
                outputs.update(zip(batch, forward(ids).clone(), strict=True))
        return torch.stack([outputs[row] for row in range(len(cursors))])
