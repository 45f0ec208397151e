"""Train an entry of `reward_models` on preference pairs."""

from branchwise.data.preferences import read_preferences
from branchwise.files import atomic, write_json
from branchwise.stages.runtime import StageRun, like_held_out, save_curve
from branchwise.tasks.registry import load_task
from branchwise.training.reward import train_reward_model
from branchwise.workspace import layout


def main(run: StageRun) -> None:
    params = run.params
    name, task = run.entry, load_task(params.task)
    settings = params.reward_models[name]
    source = settings.hub or layout.RAW / str(settings.file)
    pairs = list(read_preferences(source, task, params.data.columns, like_held_out()))
    with (
        run.resumable() as scratch,
        atomic(layout.REWARDS / name) as folder,
    ):
        figures = train_reward_model(pairs, settings, params.seed, folder, scratch)
    save_curve(f"reward-{name}", figures.pop("curve"))
    write_json(layout.DIAGNOSTICS / f"reward-{name}.json", {"format_version": 1} | figures)
