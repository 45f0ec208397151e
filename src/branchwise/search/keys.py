"""Random keys derived from (seed, problem, path, draw), never from a shared generator."""

import hashlib

_MASK = (1 << 64) - 1
_GOLDEN = 0x9E3779B97F4A7C15


def problem_key(seed: int, question: str) -> int:
    digest = hashlib.blake2b(f"{seed} {question}".encode(), digest_size=8).digest()
    return int.from_bytes(digest)


def branch(key: int, number: int) -> int:
    """The `number`-th key below `key`: SplitMix64's output at that position."""
    mixed = (key + (number + 1) * _GOLDEN) & _MASK
    mixed = (mixed ^ (mixed >> 30)) * 0xBF58476D1CE4E5B9 & _MASK
    mixed = (mixed ^ (mixed >> 27)) * 0x94D049BB133111EB & _MASK
    return mixed ^ (mixed >> 31)


def advanced(key: int, tokens: int) -> int:
    """The key with which torch's sampler goes on as it would with `key` after so many tokens."""
    return (key + (tokens << 32) * _GOLDEN) & _MASK
