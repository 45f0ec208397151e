"""A trained verifier: a language model's backbone, a value head, and the card that describes it."""

from pathlib import Path
from typing import Any, Self

import torch
from safetensors import SafetensorError
from safetensors.torch import load_file, save_file
from torch import nn

from branchwise.errors import InputError
from branchwise.models.cards import VerifierCard
from branchwise.models.loading import load_model
from branchwise.verifiers.heads import ValueHead

BACKBONE = "backbone"
HEAD = "head.safetensors"


class Verifier(nn.Module):
    def __init__(self, backbone: Any, card: VerifierCard) -> None:
        super().__init__()
        self.backbone = backbone
        self.card = card
        self.head = ValueHead(backbone.config.hidden_size, card.uncertainty)

    def forward(
        self, input_ids: torch.Tensor, **packing: Any
    ) -> tuple[torch.Tensor, torch.Tensor | None]:
        """The value after every token. Rows are padded on the right, where no mask is needed."""
        hidden = self.backbone(input_ids=input_ids, use_cache=False, **packing).last_hidden_state
        mean, spread = self.head(hidden)
        return mean, spread

    def save(self, folder: Path) -> None:
        # Left to decide, PEFT asks the Hub about a base that is itself an adapter's folder.
        options = {"save_embedding_layers": False} if hasattr(self.backbone, "peft_config") else {}
        self.backbone.save_pretrained(folder / BACKBONE, **options)
        save_file(self.head.state_dict(), folder / HEAD)
        self.card.save(folder)

    @classmethod
    def load(cls, folder: str | Path, backbone: Any = None) -> Self:
        """`backbone` is the folder's own, if the caller has loaded it in a way of its own."""
        card = VerifierCard.load(folder)
        if backbone is None:
            backbone = load_model(Path(folder, BACKBONE), with_lm_head=False)
        verifier = cls(backbone, card)
        verifier.head.to(backbone.device)
        try:
            verifier.head.load_state_dict(load_file(Path(folder, HEAD)))
        except (OSError, SafetensorError, RuntimeError) as error:
            raise InputError(f"{Path(folder, HEAD)} is missing or damaged: {error}") from None
        return verifier.eval()
