"""Copy the pretrained model, or train one from nothing."""

from branchwise.files import atomic
from branchwise.stages.memory import check_memory
from branchwise.stages.runtime import StageRun, save_curve, stored_task
from branchwise.tasks.store import load_problems
from branchwise.training.base import copy_pretrained, pretrain
from branchwise.workspace import layout


def main(run: StageRun) -> None:
    params = run.params
    settings, stored, curve = params.base, stored_task(), []
    check_memory(params)
    with run.resumable() as scratch, atomic(layout.BASE) as folder:
        if settings.model:
            copy_pretrained(settings, stored["task"], folder)
        else:
            corpus = load_problems(layout.PRACTICE) or load_problems(layout.TRAIN)
            task, words = stored["task"], stored["word_pattern"]
            curve = pretrain(corpus, task, words, settings, params.seed, folder, scratch)
    save_curve("base", curve)
