"""Runs inside vLLM, and hands over the hidden states of those requests that ask for them.

vLLM keeps the states in a cache beside the keys and values. Its own connector writes all of them,
for every request and from the first token on, and only on CUDA.
"""

from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save_file
from vllm.distributed.kv_transfer.kv_connector.v1.example_hidden_states_connector import (
    ExampleHiddenStatesConnector,
    ExampleHiddenStatesConnectorMetadata,
    PendingSave,
    extract_from_kv_cache,
)


class StatesConnector(ExampleHiddenStatesConnector):
    """A request's `kv_transfer_params` name a `file`, and the position at which to `start`."""

    def build_connector_meta(self, scheduler_output: Any) -> Any:
        saves = [*self._pending_saves.values()]
        self._pending_saves.clear()
        return ExampleHiddenStatesConnectorMetadata(saves)

    def request_finished(self, request: Any, block_ids: list[int]) -> tuple[bool, None]:
        """Whether its blocks are kept until they have been read."""
        asked, count = request.kv_transfer_params, request.num_prompt_tokens
        if not asked or request.num_computed_tokens < count:
            return False, None
        positions = torch.arange(asked["start"], count)
        save = PendingSave(request.request_id, asked["file"], positions, [*block_ids])
        self._pending_saves[request.request_id] = save
        return True, None

    def get_finished(self, finished_req_ids: set[str]) -> tuple[set[str] | None, None]:
        if not (self._is_tp_rank_zero and self.has_connector_metadata()):
            return None, None
        saves, size = self._get_connector_metadata().pending_saves, self._block_size
        for save in saves:
            positions = save.token_ids
            slots = torch.tensor(save.block_ids)[positions // size] * size + positions % size
            states = extract_from_kv_cache(self._kv_cache, slots, len(slots))
            save_file({"states": states.cpu().contiguous()}, partial := f"{save.filename}.partial")
            Path(partial).rename(save.filename)
        return {save.req_id for save in saves} or None, None
