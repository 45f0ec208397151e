"""A workspace whose models and problems are put in place by hand."""

import shutil

from tiny import QUESTIONS

from branchwise import Problem
from branchwise.tasks.store import save_problems
from branchwise.workspace import layout
from branchwise.workspace.create import init
from branchwise.workspace.editing import change_params


def with_models(folder, policy, verifier):
    init(folder, "custom")
    searches = {"beam": {"method": "beam", "beam": 2, "width": 2, "verifier": "value"}}
    search = {"max_tokens": 12, "step_tokens": 12, "temperature": 0.5, "seeds": [0]}
    change_params(folder, {"search": search, "searches": searches, "data.files": {}})
    shutil.copytree(policy, folder / layout.POLICY)
    shutil.copytree(verifier, folder / layout.VERIFIERS / "value")
    problems = [("made", Problem(question, "19", question)) for question in QUESTIONS]
    save_problems(folder / layout.VALIDATION, problems[:24])
    save_problems(folder / layout.PROBLEMS / "test.jsonl", problems[24:40])
    return folder


def write_problems(path, answer_of, count=40):
    lines = (f"{question},{answer_of(n)}\n" for n, question in enumerate(QUESTIONS[:count]))
    path.write_text("question,answer\n" + "".join(lines))
    return path
