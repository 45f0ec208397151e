"""Train an entry of `reward_models` on preference pairs."""

from branchwise.pipeline.stage import entry_name, held_out_questions, resumable, save_curve, stage
from branchwise.files import atomic, write_json
from branchwise.labelling.preferences import read_preferences
from branchwise.pipeline import layout
from branchwise.tasks.registry import load_task
from branchwise.training.reward import train_reward_model

with stage(trains=True) as params:
    name, task = entry_name(), load_task(params.task)
    settings = params.reward_models[name]
    source = settings.hub or layout.RAW / str(settings.file)
    pairs = list(read_preferences(source, task, params.data.columns, held_out_questions()))
    with (
        resumable(f"reward-{name}", pairs, settings, params.seed) as scratch,
        atomic(layout.REWARDS / name) as folder,
    ):
        figures = train_reward_model(pairs, settings, params.seed, folder, scratch)
    save_curve(f"reward-{name}", figures.pop("curve"))
    write_json(layout.DIAGNOSTICS / f"reward-{name}.json", {"format_version": 1} | figures)
