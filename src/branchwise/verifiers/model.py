"""A trained verifier: a language model's backbone, a value head, and the card that describes it."""

from pathlib import Path
from typing import Any, Self

import torch
from safetensors.torch import save_file
from torch import nn

from branchwise.errors import InputError
from branchwise.models.cards import VerifierCard
from branchwise.models.loading import load_model, save_weights, text_config
from branchwise.verifiers.heads import HEAD, ValueHead, load_head

BACKBONE = "backbone"


def as_value(output: torch.Tensor, card: VerifierCard) -> torch.Tensor:
    if card.calibration is None:
        return output
    (slope, shift), (low, high) = card.calibration, card.score_range
    return low + (high - low) * (slope * output + shift).sigmoid()


class Verifier(nn.Module):
    def __init__(self, backbone: Any, card: VerifierCard) -> None:
        super().__init__()
        self.backbone = backbone
        self.card = card
        self.head = ValueHead(text_config(backbone).hidden_size, card.uncertainty, card.head_width)
        self._no_split_modules = backbone._no_split_modules  # the layers that FSDP shards apart

    def forward(
        self, input_ids: torch.Tensor, raw: bool = False, **packing: Any
    ) -> tuple[torch.Tensor, torch.Tensor | None]:
        """The value after every token. Rows are padded on the right, where no mask is needed.

        `raw` asks for the head's output as it is, without the card's calibration.
        """
        if "attention_mask" in packing:  # CUDA's attention wants it in the weights' precision
            packing["attention_mask"] = packing["attention_mask"].to(self.backbone.dtype)
        hidden = self.backbone(input_ids=input_ids, use_cache=False, **packing).last_hidden_state
        output, spread = self.head(hidden)
        return output if raw else as_value(output, self.card), spread

    def save(self, folder: Path) -> None:
        # Left to decide, PEFT asks the Hub about a base that is itself an adapter's folder.
        options = {"save_embedding_layers": False} if hasattr(self.backbone, "peft_config") else {}
        save_weights(self.backbone, folder / BACKBONE, **options)
        save_file(self.head.state_dict(), folder / HEAD)
        self.card.save(folder)

    @classmethod
    def load(cls, folder: str | Path, backbone: Any = None) -> Self:
        """`backbone` is the folder's own, if the caller has loaded it in a way of its own."""
        card = VerifierCard.load(folder)
        if card.probe:
            raise InputError(
                f"{folder} is a probe, and this needs a verifier with its own backbone"
            )
        if backbone is None:
            backbone = load_model(Path(folder, BACKBONE), with_lm_head=False)
        verifier = cls(backbone, card)
        verifier.head.to(backbone.device)
        load_head(verifier.head, folder)
        return verifier.eval()
