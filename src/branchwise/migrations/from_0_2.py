"""What a workspace of 0.2 or earlier lacked."""

from contextlib import suppress
from pathlib import Path

from branchwise.data import pools
from branchwise.data.rollouts import how_drawn
from branchwise.errors import InputError
from branchwise.files import write_json, write_text
from branchwise.solver.solver import Solver
from branchwise.tables import DRAWN, open_table, rows_of, write_table
from branchwise.tasks.ledger import HELD_OUT_FIRST, Ledger
from branchwise.tasks.splits import DataSettings
from branchwise.tasks.store import load_problems
from branchwise.workspace import layout
from branchwise.workspace.dvc_graph import Stage
from branchwise.workspace.params import Params, read_yaml
from branchwise.workspace.run_plan import choice_of


def add_choice(root: Path, search: str) -> None:
    """The output of the stage `choose`, whose work the search's own stage used to do."""
    write_json(root / layout.choice_of(search), {"format_version": 1} | choice_of(search, root))


def add_ledger(root: Path, params: Params) -> None:
    """From the stored problems, so that they keep their splits when others are added."""
    if (root / layout.LEDGER).exists() or not (root / layout.TRAIN).is_file():
        return
    ran = read_yaml(root / layout.LOCK)["stages"]["prepare"]["params"][str(layout.PARAMS)]
    data, ledger = DataSettings.parse(ran["data"] | {"group": params.data.group}), Ledger()
    given = {*data.files, *data.hub}
    for split in HELD_OUT_FIRST if "train" in given else ():
        if split == "train" or split not in given:
            ledger.record(split, load_problems(root / layout.PROBLEMS / f"{split}.jsonl"))
    ledger.save(root / layout.LEDGER, data.drawing(ran["seed"] if data.seed is None else data.seed))
    write_text(root / layout.VERDICTS, "\n")


def add_how_drawn(stage: Stage, params: Params, root: Path) -> None:
    """Stored samples did not name their sampler. They were replayed for the workspace's policy."""
    if stage.script == "pool":
        table, splits = root / layout.POOLS / stage.entry / pools.SAMPLES, [stage.entry]
    elif stage.script == "rollouts" and params.pools:
        table = root / layout.ROLLOUTS
        splits = ["validation"] if layout.checkpoints(root) else ["train", "validation"]
    else:
        return
    with open_table(table) as file:
        schema = file.schema_arrow
    if DRAWN in schema.metadata or "draws" not in schema.names:
        return
    with suppress(InputError, OSError):  # such as a server that is down; searches then draw anew
        solver = Solver(root / layout.POLICY, seed=params.seed, **params.rollouts.sampling)
        if drawn := how_drawn(solver):
            write_table(table, rows_of(table), schema, drawn=dict.fromkeys(splits, drawn))
