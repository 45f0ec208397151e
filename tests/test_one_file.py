"""A new method or back end, with options of its own, is one file."""

import shutil

from commands import ROOT, run

from branchwise import Solver

METHOD = """
from branchwise.search.declaration import method
from branchwise.settings import Settings


class Options(Settings):
    copies: int = 1


@method(options=Options)
def thrice(tree):
    return (yield from tree.roll_out([tree.root] * tree.options.copies))
"""
BACKEND = """
from branchwise.engine.backend import Backend
from branchwise.settings import Settings


class Parrot(Backend):
    class Options(Settings):
        word: str = "0"

    def reply(self, request):
        return f"The answer is {self.options.word}."
"""


def test_as_files_of_the_package(tmp_path):
    package = shutil.copytree(ROOT / "src/branchwise", tmp_path / "branchwise")
    (package / "search/methods/thrice.py").write_text(METHOD)
    (package / "engine/backends/parrot.py").write_text(BACKEND)
    solver = "Solver('any', method='thrice', copies=3, backend='parrot', word='7')"
    code = f"from branchwise import Solver; r = {solver}.solve('Q?')\n"
    code += "print(r.answer, len(r.candidates))"
    assert run("python", "-c", code, PYTHONPATH=tmp_path).stdout == "7 3\n"


def test_as_plugins(tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(tmp_path)
    (tmp_path / "both_parts.py").write_text(METHOD + BACKEND)
    parts = {"method": "both_parts:thrice", "backend": "both_parts:Parrot"}
    result = Solver("any", copies=3, word="7", **parts).solve("Q?")
    assert (result.answer, len(result.candidates)) == ("7", 3)
