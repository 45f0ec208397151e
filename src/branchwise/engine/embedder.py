"""Step embeddings, from a sentence-transformers model or from the policy's own hidden states."""

from collections.abc import Sequence

import numpy as np
import torch

from branchwise.engine.model_settings import POLICY_STATES
from branchwise.engine.runner import Runner
from branchwise.engine.states import StateReader, TokenPath, probed_layers
from branchwise.engine.trie import Meter
from branchwise.models.cards import POOLINGS
from branchwise.models.loading import explained, text_config
from branchwise.search.node import Node

MAX_REMEMBERED = 1 << 13

Wanted = tuple[str, Node, Meter]  # a step's text, its node, and who pays for any forward pass


class Embedder:
    """Each text is computed once."""

    def __init__(self, name: str, device: torch.device) -> None:
        from sentence_transformers import SentenceTransformer

        with explained(name) as source:
            self.model = SentenceTransformer(str(source), device=str(device))
        self.name = name
        self._vectors: dict[str, np.ndarray] = {}

    def embed(self, wanted: Sequence[Wanted]) -> list[np.ndarray]:
        texts = [text for text, *_ in wanted]
        if len(self._vectors) > MAX_REMEMBERED:
            self._vectors.clear()
        if new := [text for text in dict.fromkeys(texts) if text not in self._vectors]:
            vectors = self.model.encode(
                new, batch_size=256, normalize_embeddings=True, show_progress_bar=False
            )
            self._vectors.update(zip(new, vectors, strict=True))
        return [self._vectors[text] for text in texts]


class StateEmbedder:
    """The mean of a step's hidden states in the middle layers, which sampling has computed."""

    name = POLICY_STATES

    def __init__(self, runner: Runner) -> None:
        depth = text_config(runner.model).num_hidden_layers
        self.reader = StateReader(runner, probed_layers("auto", depth))

    def embed(self, wanted: Sequence[Wanted]) -> list[np.ndarray]:
        parents = {node.parent or node: meter for _, node, meter in wanted}
        before = dict(zip(parents, self._totals([*parents.items()]), strict=True))
        steps = self._totals([(node, meter) for _, node, meter in wanted])
        steps = steps - torch.stack([before[node.parent or node] for _, node, _ in wanted])
        return [*torch.nn.functional.normalize(steps).numpy()]

    def _totals(self, wanted: Sequence[tuple[Node, Meter]]) -> torch.Tensor:
        """Of the states along each path. They begin with the prompt's last."""
        paths = [TokenPath.of(node, meter) for node, meter in wanted]
        means = self.reader.read(paths).states[:, :, POOLINGS.index("mean")].flatten(1)
        counts = [1 + len(path.tokens) - path.prompt - path.closed for path in paths]
        return means * torch.tensor(counts)[:, None]
