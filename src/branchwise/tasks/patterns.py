"""What copies of one question share, and what near-duplicates do."""

import re

# A capitalised word is a name, or opens a sentence and says little.
_NAME_OR_NUMBER = re.compile(r"\b[A-Z][a-z]+\b|\d+(?:[.,]\d+)*")
_PRONOUNS = {"he", "she", "his", "her", "him", "s"}  # they change with the name
LEAST_WORDS = 5  # a shorter pattern, such as "what is", would join unrelated questions


def identity(question: str) -> str:
    """What two copies of one question share."""
    return " ".join(question.casefold().split())


def pattern(question: str) -> str:
    """What two questions share that differ only in their numbers, names and punctuation."""
    words = re.findall(r"\w+|[+*/=^<>]", _NAME_OR_NUMBER.sub(" ", question).casefold())
    words = [word for word in words if word not in _PRONOUNS]
    return " ".join(words) if len(words) >= LEAST_WORDS else identity(question)
