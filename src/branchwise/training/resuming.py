"""The checkpoints that an interrupted training goes on from."""

import json
from pathlib import Path

from branchwise.files import remove, write_json
from branchwise.progress import notice
from branchwise.runtime.distributed import wait_for_all
from branchwise.runtime.shards import training_rank

COMPLETE = "complete"  # marks a checkpoint that no kill cut short, and lists its files' sizes
KEPT = 2  # so that a damaged one costs only its own steps


def seal(checkpoint: Path) -> None:
    """Mark a checkpoint as whole, and remove those that it makes needless."""
    write_json(checkpoint / COMPLETE, _sizes(checkpoint))
    kept = _sealed(checkpoint.parent)[:KEPT]
    for other in {*checkpoint.parent.glob("checkpoint-*")} - {*kept}:
        remove(other)


def latest(scratch: Path) -> tuple[int, str | None]:
    """The step and the folder of the last sound checkpoint. Damaged ones are set aside."""
    for checkpoint in [] if training_rank() else _sealed(scratch):
        if not (damaged := _damaged_file(checkpoint)):
            break
        remove(aside := checkpoint.with_name(f"damaged-{checkpoint.name}"))
        checkpoint.rename(aside)
        notice(f"{damaged} is damaged, so its checkpoint is set aside as {aside.name}")
    wait_for_all()
    return next(((_step(one), str(one)) for one in _sealed(scratch)), (0, None))


def _sealed(scratch: Path) -> list[Path]:
    """The latest first."""
    markers = scratch.glob(f"checkpoint-*/{COMPLETE}")
    return sorted((marker.parent for marker in markers), key=_step, reverse=True)


def _step(checkpoint: Path) -> int:
    return int(checkpoint.name.rpartition("-")[2])


def _sizes(checkpoint: Path) -> dict[str, int]:
    files = (path for path in checkpoint.rglob("*") if path.is_file() and path.name != COMPLETE)
    return {path.relative_to(checkpoint).as_posix(): path.stat().st_size for path in files}


def _damaged_file(checkpoint: Path) -> Path | None:
    try:
        expected = json.loads((checkpoint / COMPLETE).read_bytes())
    except ValueError:
        return checkpoint / COMPLETE
    found = _sizes(checkpoint)
    return next((checkpoint / name for name in expected if found.get(name) != expected[name]), None)
