"""Train an entry of `embedders`."""

from branchwise.pipeline.stage import entry_name, resumable, save_curve, stage
from branchwise.files import atomic, load_table, write_json
from branchwise.pipeline import layout
from branchwise.progress import notice
from branchwise.training.embedder import train_embedder

with stage(trains=True) as params:
    name = entry_name()
    settings, seed = params.embedders[name], params.seed
    pairs, start = layout.PAIRS / f"{settings.pairs}.parquet", settings.model or str(layout.BASE)
    with (
        resumable(f"embedder-{name}", pairs, layout.BASE, settings, seed) as scratch,
        atomic(layout.EMBEDDERS / name) as folder,
    ):
        curve, figures = train_embedder(start, load_table(pairs), settings, seed, folder, scratch)
    save_curve(f"embedder-{name}", curve)
    write_json(layout.DIAGNOSTICS / f"embedder-{name}.json", figures)
    notice(f"correlation with held-out labels: {figures['correlation']}")
