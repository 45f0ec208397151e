"""Train an entry of `embedders`."""

from branchwise.data.pairs import read_pairs
from branchwise.files import atomic, write_json
from branchwise.progress import notice
from branchwise.stages.runtime import StageRun, save_curve
from branchwise.tables import load_table
from branchwise.training.embedder import train_embedder
from branchwise.workspace import layout


def main(run: StageRun) -> None:
    params = run.params
    name = run.entry
    settings, seed = params.embedders[name], params.seed
    pairs, start = layout.PAIRS / f"{settings.pairs}.parquet", settings.model or str(layout.BASE)
    tested = read_pairs(layout.RAW / settings.tested_on) if settings.tested_on else []
    with (
        run.resumable() as scratch,
        atomic(layout.EMBEDDERS / name) as folder,
    ):
        curve, figures = train_embedder(
            start, load_table(pairs), settings, seed, folder, scratch, tested
        )
    save_curve(f"embedder-{name}", curve)
    write_json(layout.DIAGNOSTICS / f"embedder-{name}.json", figures)
    notice(f"correlation with held-out labels: {figures['correlation']}")
