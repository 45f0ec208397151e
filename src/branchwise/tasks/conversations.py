"""Rows that hold a chat, and verl's rows, rewritten with plain columns."""

from typing import Any

from branchwise.errors import InputError
from branchwise.tasks.cells import text_of
from branchwise.tasks.records import Record, column_key

CHAT_COLUMNS = ("messages", "conversations", "conversation")
_ROLES = {"human": "user", "gpt": "assistant", "model": "assistant", "developer": "system"}


def with_plain_columns(record: Record) -> Record:
    cells: dict[str, Any] = {}
    taken = {column_key(name) for name in record.cells}
    for name, value in record.cells.items():
        key = column_key(name)
        if not _is_chat(value):
            cells[name] = value
        elif key in ("completion", "solution", "response"):
            cells[name] = "\n".join(_text(record, turn) for turn in value)
        elif key in ("prompt", "question", "problem"):
            cells[name] = _asked(record, value)
        elif key in CHAT_COLUMNS and not taken & {"prompt", "question", "problem"}:
            answered = _role(value[-1]) == "assistant"
            cells["question"] = _asked(record, value[:-1] if answered else value)
            if answered:
                cells[name if "solution" in taken else "solution"] = _text(record, value[-1])
        else:
            cells[name] = value
        if key == "reward_model" and isinstance(value, dict) and "ground_truth" not in taken:
            cells["ground_truth"] = value.get("ground_truth")
    return record._replace(cells=cells)


def _is_chat(value: Any) -> bool:
    return bool(value) and isinstance(value, list) and all(map(_role, value))


def _role(turn: Any) -> str | None:
    role = turn.get("role", turn.get("from")) if isinstance(turn, dict) else None
    return _ROLES.get(str(role).lower(), str(role).lower()) if role else None


def _text(record: Record, turn: dict[str, Any]) -> str:
    content = turn.get("content", turn.get("value"))
    parts = content if isinstance(content, list) else [content]
    texts = (part.get("text", part) if isinstance(part, dict) else part for part in parts)
    return "\n".join(filter(None, (text_of(record, text) for text in texts)))


def _asked(record: Record, turns: list[dict[str, Any]]) -> str:
    """A system turn is part of what was asked, and so it opens the question."""
    if (roles := [_role(turn) for turn in turns]) not in (["user"], ["system", "user"]):
        raise InputError(
            f"{record.place}: a problem is one user turn, perhaps after a system turn, and this "
            f"chat asks in the turns {', '.join(map(str, roles)) or '(none)'}"
        )
    return "\n\n".join(filter(None, (_text(record, turn) for turn in turns)))
