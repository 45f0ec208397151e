"""How the engine runs a model, and the plain way to do it: a full forward pass, with no cache."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch

from branchwise.engine.trie import Cursor
from branchwise.models.loading import context_length

TOKENS_A_FORWARD = 2048


class Runner:
    """The reference that the cached path is tested against."""

    def __init__(self, model: Any) -> None:
        self.model = model
        self.device = model.device
        self.context = context_length(model)
        # The sequences that may yet be continued, the most needed first.
        self.live: Callable[[], Iterable[Sequence[int]]] = tuple
        self.overflowed = False  # whether the last call's sequences did not fit in memory together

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
