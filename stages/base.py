"""Copy the pretrained model, or train one from nothing."""

from branchwise.pipeline.stage import resumable, save_curve, stage, stored_task
from branchwise.files import atomic
from branchwise.pipeline import layout
from branchwise.tasks.store import load_problems
from branchwise.training.base import copy_pretrained, pretrain

with stage(trains=True) as params, atomic(layout.BASE) as folder:
    settings, stored, curve = params.base, stored_task(), []
    if settings.model:
        copy_pretrained(settings.model, stored["task"], folder)
    else:
        corpus = load_problems(layout.PRACTICE) or load_problems(layout.TRAIN)
        inputs = layout.PRACTICE, layout.TRAIN, stored, settings, params.seed
        with resumable("base", *inputs) as scratch:
            task, words = stored["task"], stored["word_pattern"]
            curve = pretrain(corpus, task, words, settings, params.seed, folder, scratch)
    save_curve("base", curve)
