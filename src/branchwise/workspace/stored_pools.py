"""The samples of a workspace that a search can replay."""

from pathlib import Path

from branchwise.data import pools
from branchwise.files import read_versioned
from branchwise.search.requests import Sampling
from branchwise.solver.replay import Pool
from branchwise.solver.settings import SolverSettings
from branchwise.tables import rows_of
from branchwise.workspace import layout
from branchwise.workspace.params import Params


def stored_pool(
    params: Params, run: SolverSettings, split: str, root: Path = Path()
) -> Pool | None:
    """The stored samples of a split, if they were drawn from the model as it runs there."""
    drawn = SolverSettings.parse(params.rollouts.sampling)
    alike = {"dtype", "backend", "thinking_budget", "least_thinking"}
    if drawn.model_dump(include=alike) != run.model_dump(include=alike):
        return None
    sampling = Sampling(drawn.temperature, drawn.top_k, drawn.top_p)
    if split in params.pools:
        folder = root / layout.POOLS / split
        seconds = read_versioned(folder / pools.ABOUT, pools.FORMAT_VERSION)["seconds"]
        rows = rows_of(folder / pools.SAMPLES)
        return Pool(rows, params.seed, sampling, folder / pools.STATES, seconds)
    # Several checkpoints take turns at the training problems, each with a seed of its own.
    one_policy = not layout.checkpoints(root)
    if params.pools and (split == "validation" or (split == "train" and one_policy)):
        rows = (row for row in rows_of(root / layout.ROLLOUTS) if row["split"] == split)
        return Pool(rows, params.seed, sampling, root / layout.STATES)
    return None
