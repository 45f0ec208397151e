"""For models that the prefix cache cannot serve, such as hybrid and recurrent ones.

Their state cannot be cut into tokens. So transformers' own cache is kept for whole sequences: in a
batch for those that are decoded together, and by itself for each that has stopped.
"""

import copy
import inspect
import math
from collections import OrderedDict, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from transformers import Cache

from branchwise.engine.cpu.tuning import tune
from branchwise.engine.passes import TOLERANCES, relative_gap
from branchwise.engine.runner import TOKENS_A_FORWARD, Runner
from branchwise.engine.survey import TOKENS, Unfit, position_switch
from branchwise.engine.trie import Cursor, Meter
from branchwise.models.loading import text_config

Tokens = tuple[int, ...]
CACHE_ARGUMENTS = ("cache", "past_key_values", "cache_params")


@dataclass(eq=False)
class _Batch:
    """The state after some sequences of one length."""

    sequences: list[Tokens]
    cache: Any
    outputs: torch.Tensor  # (sequences, 1, size): at the last token
    is_logits: bool
    passing: bool  # made by a decoding step, and so of no use once it has been continued

    def part(self, rows: list[int]) -> "_Batch":
        cache = copy.deepcopy(self.cache, {id(one): one for one in self._tensors if one.ndim > 1})
        cache.reorder_cache(torch.tensor(rows))  # which copies those rows
        sequences = [self.sequences[row] for row in rows]
        return _Batch(sequences, cache, self.outputs[rows], self.is_logits, False)

    @property
    def size(self) -> int:
        return sum(tensor.nbytes for tensor in [*self._tensors, self.outputs])

    @property
    def _tensors(self) -> list[torch.Tensor]:
        held = [value for layer in self.cache.layers for value in vars(layer).values()]
        held += [one for value in held if isinstance(value, dict) for one in value.values()]
        return [value for value in held if isinstance(value, torch.Tensor)]


class StockCacheRunner(Runner):
    def __init__(self, model: Any, budget_bytes: int, int8: bool = False) -> None:
        """Raises Unfit if the model's own cache does not give what a plain pass does."""
        super().__init__(model, int8)
        self._budget, self._switch = budget_bytes, position_switch(model)
        self.clear()
        singly, together = self._gap(1), self._gap(TOKENS_A_FORWARD)
        if not singly <= TOLERANCES[model.dtype]:
            raise Unfit("its own cache does not agree with a plain pass")
        # Some recurrent layers forget their state if they are given several tokens at once.
        self._chunk = TOKENS_A_FORWARD if together <= 4 * singly + 1e-6 else 1
        self.adopt(model)

    def adopt(self, model: Any) -> None:
        tune(model, self.int8, fuse=False)
        super().adopt(model)

    def clear(self) -> None:
        self._batches: OrderedDict[_Batch, int] = OrderedDict()  # with bytes, the oldest first
        self._known: dict[int, dict[Tokens, _Batch]] = defaultdict(dict)  # by length
        self._bytes = 0

    def hidden(self, cursors: Sequence[Cursor], last: int = 1) -> torch.Tensor:
        return self._outputs(cursors, False) if last == 1 else super().hidden(cursors, last)

    def logits(self, cursors: Sequence[Cursor], last: int = 1) -> torch.Tensor:
        return self._outputs(cursors, True).float() if last == 1 else super().logits(cursors, last)

    def _outputs(self, cursors: Sequence[Cursor], is_logits: bool) -> torch.Tensor:
        sequences = [(*cursor.tokens,) for cursor in cursors]
        found: dict[Tokens, torch.Tensor] = {}
        groups: dict[tuple[_Batch | None, int], list[Tokens]] = defaultdict(list)
        for tokens, cursor in dict(zip(sequences, cursors, strict=True)).items():
            batch = self._longest_start(tokens, is_logits)
            known = len(batch.sequences[0]) if batch else 0
            cursor.meter.tokens += len(tokens) - known
            if batch and known == len(tokens):
                found[tokens] = batch.outputs[batch.sequences.index(tokens)]
            else:
                groups[batch, len(tokens)].append(tokens)
        continued: dict[_Batch, set[Tokens]] = defaultdict(set)
        for (batch, length), own in groups.items():
            known = len(batch.sequences[0]) if batch else 0
            cache = None
            if batch:
                rows = {tokens: row for row, tokens in enumerate(batch.sequences)}
                cache = batch.part([rows[tokens[:known]] for tokens in own]).cache
                if batch.passing and length == known + 1:
                    continued[batch].update(tokens[:known] for tokens in own)
            self._keep(after := self._extended(cache, own, known, is_logits))
            found.update(zip(own, after.outputs, strict=True))
        for batch, gone in continued.items():
            self._drop(batch)
            if stopped := [row for row, one in enumerate(batch.sequences) if one not in gone]:
                self._keep(batch.part(stopped))
        while self._bytes > self._budget and len(self._batches) > len(groups):
            self._drop(next(iter(self._batches)))
        return torch.stack([found[tokens] for tokens in sequences])

    def _longest_start(self, tokens: Tokens, is_logits: bool) -> _Batch | None:
        shortest = self._switch if self._switch and len(tokens) > self._switch else 0
        for length in sorted((n for n in self._known if shortest < n <= len(tokens)), reverse=True):
            batch = self._known[length].get(tokens[:length])
            if batch and (length < len(tokens) or batch.is_logits == is_logits):
                self._batches.move_to_end(batch)
                return batch
        return None

    def _extended(self, cache: Any, sequences: list[Tokens], known: int, is_logits: bool) -> _Batch:
        model = self.model if is_logits else self.model.base_model
        takes = inspect.signature(model.forward).parameters
        argument = next(name for name in CACHE_ARGUMENTS if name in takes)
        options = {"logits_to_keep": 1} if "logits_to_keep" in takes else {}
        ids = torch.tensor([tokens[known:] for tokens in sequences], device=self.device)
        for part in ids.split(self._chunk, dim=1) if known else [ids]:
            output = model(input_ids=part, use_cache=True, **{argument: cache}, **options)
            cache = next(one for one in output.values() if isinstance(one, Cache))
        passing = known > 0 and ids.shape[1] == 1
        return _Batch(sequences, cache, output[0][:, -1:].clone(), is_logits, passing)

    def _keep(self, batch: _Batch) -> None:
        self._batches[batch] = size = batch.size
        self._bytes += size
        self._known[len(batch.sequences[0])].update(dict.fromkeys(batch.sequences, batch))

    def _drop(self, batch: _Batch) -> None:
        self._bytes -= self._batches.pop(batch)
        known = self._known[length := len(batch.sequences[0])]
        for tokens in (tokens for tokens in batch.sequences if known.get(tokens) is batch):
            del known[tokens]
        if not known:
            del self._known[length]

    @torch.inference_mode()
    def _gap(self, chunk: int) -> float:
        """From a plain pass, on a sequence that is forked and then continued in such chunks."""
        self._chunk = chunk
        tokens = [token % text_config(self.model).vocab_size for token in TOKENS]
        calls = [[tokens[:2]], [[*tokens[:2], 1], tokens[:3]], [tokens, [*tokens[:2], 1, 2]]]
        try:
            for sequences in calls:
                found = self.hidden(cursors := [Cursor(one, Meter()) for one in sequences])
            return relative_gap(found, Runner.hidden(self, cursors))
        except Exception:  # each family fails in its own way
            return math.inf
        finally:
            self.clear()
