"""Step embeddings from a sentence-transformers model, each text computed once."""

from collections.abc import Sequence

import numpy as np
import torch

from branchwise.models.loading import explained

MAX_REMEMBERED = 1 << 13


class Embedder:
    def __init__(self, name: str, device: torch.device) -> None:
        from sentence_transformers import SentenceTransformer

        with explained(name) as source:
            self.model = SentenceTransformer(str(source), device=str(device))
        self.name = name
        self._vectors: dict[str, np.ndarray] = {}

    def embed(self, texts: Sequence[str]) -> list[np.ndarray]:
        if len(self._vectors) > MAX_REMEMBERED:
            self._vectors.clear()
        if new := [text for text in dict.fromkeys(texts) if text not in self._vectors]:
            vectors = self.model.encode(
                new, batch_size=256, normalize_embeddings=True, show_progress_bar=False
            )
            self._vectors.update(zip(new, vectors, strict=True))
        return [self._vectors[text] for text in texts]
