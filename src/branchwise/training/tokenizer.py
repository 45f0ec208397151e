"""A tokenizer for a model that is trained from nothing."""

from collections.abc import Iterable
from typing import Any

from tokenizers import Regex, Tokenizer, decoders, models, pre_tokenizers, trainers
from transformers import PreTrainedTokenizerFast

END, UNKNOWN = "<end>", "<unk>"
_UNSPACED = {"( ": "(", " )": ")", " \n": "\n", "\n ": "\n"}


def train_tokenizer(texts: Iterable[str], size: int, word_pattern: str | None) -> Any:
    """Byte-level BPE; or with a pattern, one token a word, and no tokens spent on spaces."""
    trainer: trainers.Trainer
    if word_pattern is None:
        tokenizer = Tokenizer(models.BPE())
        tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
        tokenizer.decoder = decoders.ByteLevel()
        trainer = trainers.BpeTrainer(
            vocab_size=size,
            special_tokens=[END],
            initial_alphabet=pre_tokenizers.ByteLevel.alphabet(),
            show_progress=False,
        )
    else:
        tokenizer = Tokenizer(models.WordLevel(unk_token=UNKNOWN))
        tokenizer.pre_tokenizer = pre_tokenizers.Split(Regex(word_pattern), "removed", invert=True)
        tidying = [decoders.Replace(spaced, tight) for spaced, tight in _UNSPACED.items()]
        tokenizer.decoder = decoders.Sequence(
            [decoders.WordPiece(cleanup=False), decoders.Fuse(), *tidying]
        )
        trainer = trainers.WordLevelTrainer(
            vocab_size=size, special_tokens=[END, UNKNOWN], show_progress=False
        )
    tokenizer.train_from_iterator(texts, trainer)
    unknown = {"unk_token": UNKNOWN} if word_pattern else {}
    return PreTrainedTokenizerFast(
        tokenizer_object=tokenizer, eos_token=END, pad_token=END, **unknown
    )
