"""What probes read, from the hidden states that vLLM computed as it sampled."""

import itertools
import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file

from branchwise.engine.passes import agrees
from branchwise.engine.runner import FORECASTS_AT_ONCE, Runner
from branchwise.engine.survey import TOKENS, Unfit, logits_of
from branchwise.engine.trie import Cursor, Meter
from branchwise.models.loading import Loading, load_model, text_config
from branchwise.verifiers.features import Forecast, Trace

PATHS_AT_ONCE = 64  # whose states wait in files
SECONDS_FOR_A_FILE, POLL_SECONDS = 60, 0.001

Read = Callable[[Sequence[Cursor], Sequence[dict[str, Any]]], object]  # with each one's parameters


def engine_options(layers: Sequence[int]) -> dict[str, Any]:
    """With which vLLM keeps the outputs of these layers in its cache."""
    extraction = {"method": "extract_hidden_states", "num_speculative_tokens": 1}
    drafting = {"hf_config": {"eagle_aux_hidden_state_layer_ids": [*layers]}}
    connector = {"kv_connector": "StatesConnector", "kv_role": "kv_producer"}
    module = {"kv_connector_module_path": f"{__package__}.vllm_connector"}
    return {
        "speculative_config": extraction | {"draft_model_config": drafting},
        "kv_transfer_config": connector | module,
    }


class VllmStates(Runner):
    """Of the policy it holds only the last norm and the output layer, which give the forecasts."""

    def __init__(self, name: str, loading: Loading, layers: Sequence[int], read: Read) -> None:
        """`layers` end with the last. Raises Unfit if vLLM's states are not those of torch."""
        super().__init__(load_model(name, loading._replace(dtype="auto", device_map="cpu")))
        self._layers, self._read, self._numbers = [*layers], read, itertools.count()
        self._folder = tempfile.TemporaryDirectory(prefix="branchwise-")
        self._check()
        del self._blocks[:]
        self.model.set_input_embeddings(torch.nn.Identity())
        self.model.to(loading.device_map, getattr(torch, loading.dtype))
        self.device = self.model.device

    @torch.inference_mode()
    def _check(self) -> None:
        cursors = [Cursor([one % text_config(self.model).vocab_size for one in TOKENS], Meter())]
        (expected,) = Runner.traces(self, cursors, [1], self._layers)
        try:
            (found,) = self.traces(cursors, [1], self._layers)
            pairs = [(found.states, expected.states)]
            pairs.append((found.forecast.logprobs, expected.forecast.logprobs))
            if all(agrees(*pair, torch.bfloat16) for pair in pairs):
                return
        except (AttributeError, RuntimeError, IndexError, TimeoutError) as error:
            raise Unfit(f"they cannot be read ({error!s:.100})") from error
        raise Unfit("they differ from torch's")

    def traces(
        self, cursors: Sequence[Cursor], starts: Sequence[int], layers: Sequence[int]
    ) -> Iterator[Trace]:
        columns = [self._layers.index(layer) for layer in layers]
        for first in range(0, len(cursors), PATHS_AT_ONCE):
            some = slice(first, first + PATHS_AT_ONCE)
            for states in self._states(cursors[some], starts[some]):
                hidden = self.model.base_model.norm(states[:, -1].to(self.model.dtype))
                parts = (logits_of(self.model, one) for one in hidden.split(FORECASTS_AT_ONCE))
                joined = map(torch.cat, zip(*map(Forecast.of, parts), strict=True))
                seen = self._stacked([states[:, column] for column in columns], len(states))
                yield Trace(seen[None], Forecast(*(part[None] for part in joined)), [len(states)])

    def _states(self, cursors: Sequence[Cursor], starts: Sequence[int]) -> Iterator[torch.Tensor]:
        """(positions, layers, hidden size). vLLM computes only what has left its prefix cache."""
        files = [Path(self._folder.name, str(next(self._numbers))) for _ in cursors]
        asks = [
            {"extra_args": {"kv_transfer_params": {"file": str(file), "start": start}}}
            for file, start in zip(files, starts, strict=True)
        ]
        self._read(cursors, asks)
        for file in files:
            deadline = time.monotonic() + SECONDS_FOR_A_FILE
            while not file.exists():
                if time.monotonic() > deadline:
                    raise TimeoutError("vLLM did not hand over its hidden states")
                time.sleep(POLL_SECONDS)
            states = load_file(file)["states"].to(self.device)
            file.unlink()
            yield states
