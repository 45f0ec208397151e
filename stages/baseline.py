"""Train an entry of `baselines`: rejection sampling, PPO or GRPO."""

from branchwise.pipeline.stage import entry_name, resumable, save_work, stage
from branchwise.pipeline import layout
from branchwise.pipeline.baselines import train_baseline

with stage() as params:
    name = entry_name()
    inputs = layout.POLICY, layout.VERIFIERS, layout.REWARDS, layout.TRAIN, layout.PLUGINS
    settings = params.baselines[name], params.sft, params.iteration.distil, params.reward
    with resumable(f"baseline-{name}", *inputs, *settings, params.seed) as scratch:
        figures = train_baseline(params, name, scratch)
    save_work(layout.BASELINE_REPORTS / name / "training.json", figures)
