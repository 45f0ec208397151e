"""Problem files as people really save them."""

import json

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from branchwise import InputError, Problem
from branchwise.tasks.reading import Columns, HubSource, read_problems
from branchwise.tasks.registry import TaskSettings, load_task

ROWS = [("Name it, quickly; now", "007"), ('Say "half"', "1/2"), ("Größe?\nTwo lines", "None")]
ROWS += [("A thousand", "1e3")]
EXPECTED = [Problem(question, gold, str(n)) for n, (question, gold) in enumerate(ROWS, 1)]
RECORDS = [{"question": question, "answer": gold} for question, gold in ROWS]


def delimited(separator=",", header=("question", "answer"), between=""):
    lines = [separator.join(['"{}"'.format(q.replace('"', '""')), gold]) for q, gold in ROWS]
    return f"\n{between}".join([separator.join(header), *lines]) + "\n"


@pytest.fixture
def read(tmp_path):
    def read(name, content, task=None, **columns):
        path = tmp_path / name
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
        task = load_task(task or TaskSettings(grader="text"))
        return [problem for _, problem in read_problems(path, task, Columns(**columns))]

    return read


JSON_LINES = "".join(json.dumps(record) + "\n" for record in RECORDS)
SAVED_AS = {
    "clean.csv": delimited(),
    "mark.csv": "\ufeff" + delimited(),
    "crlf.csv": delimited().replace("\n", "\r\n"),
    "semicolons.csv": delimited(";"),
    "tabs.tsv": delimited("\t"),
    "blank-rows.csv": "\n" + delimited(between="\n,\n"),
    "title.csv": "My questions, autumn term\n\n" + delimited(),
    "excel.CSV": "\ufeffsep=;\r\nQuiz;\r\n" + delimited(";", (" PROBLEM ", "Gold ")),
    "joined.csv": delimited(between="question,answer\n"),
    "clean.jsonl": JSON_LINES,
    "messy.jsonl": "\ufeff\r\n"
    + JSON_LINES.replace("\n", "\r\n\r\n").replace("question", " Prompt"),
    "numbers.jsonl": JSON_LINES.replace('"1e3"', "1e3"),
    "array.json": json.dumps(RECORDS, indent=1),
    "lines.json": JSON_LINES,
}


@pytest.mark.parametrize("name", SAVED_AS)
def test_every_way_of_saving_gives_the_same_problems(read, name):
    assert read(name, SAVED_AS[name]) == EXPECTED


def test_parquet(read, tmp_path):
    pq.write_table(pa.Table.from_pylist(RECORDS), tmp_path / "made")
    assert read("problems.parquet", (tmp_path / "made").read_bytes()) == EXPECTED


def test_a_data_set_loads_through_datasets(tmp_path, monkeypatch):
    monkeypatch.setattr("datasets.config.HF_DATASETS_CACHE", tmp_path / "cache")
    (tmp_path / "set").mkdir()
    pq.write_table(pa.Table.from_pylist(RECORDS), tmp_path / "set/test.parquet")
    task, source = load_task(TaskSettings(grader="text")), str(tmp_path / "set")
    assert [p for _, p in read_problems(HubSource(id=source, split="test"), task)] == EXPECTED
    with pytest.raises(InputError, match="cannot load the data set"):
        list(read_problems(HubSource(id=source, split="train"), task))


def test_columns_can_be_named(read):
    content = delimited(header=("Aufgabe", "Lösung"))
    assert read("de.csv", content, question="aufgabe", answer="LÖSUNG") == EXPECTED


BROKEN = {
    "empty.csv": ("", "no header"),
    "header-only.csv": ("question,answer\n", "no problems"),
    "unknown.csv": ("a,b\n1,2\n", "no header with any of the columns"),
    "comma.csv": ("question,answer\nok,1\nWhat, then?,2\n", "line 3: 3 cells under a header of 2"),
    "quote.csv": ('question,answer\nok,1\n"open,2\nmore,3\n', "line 3: .*quotes"),
    "twice.csv": ("question,answer,Answer\nq,1,2\n", "line 1: the column 'answer' appears twice"),
    "either.csv": ("question,answer,gold\nq,1,2\n", "line 2: both 'answer' and 'gold'"),
    "no-question.csv": ("question,answer\n,1\n", "line 2: no question"),
    "latin.csv": ("question,answer\nGröße,1\n".encode("cp1252"), "not UTF-8"),
    "cut.jsonl": (JSON_LINES[:-5], "line 4: not valid JSON"),
    "list.jsonl": ('["q", 1]\n', "line 1: expected an object"),
    "nested.jsonl": ('{"question": "q", "answer": {"a": 1}}\n', "line 1: expected text"),
    "keys.jsonl": ('{"question": "q", "answer": 1, "answer": 2}', "line 1: a key appears twice"),
    "long-row.jsonl": (json.dumps({"question": "x" * 10**6}), "line 1: longer than 1,000,000"),
    "long-answer.csv": (f"question,answer\nq,{'1' * 2001}\n", "line 2: .* over 2,000"),
    "not.parquet": ("question,answer\n", "not a Parquet file"),
    "sheet.xlsx": ("", "expected a .jsonl"),
}


@pytest.mark.parametrize("name", BROKEN)
def test_a_broken_file_is_refused_with_its_name_row_and_cause(read, name):
    content, message = BROKEN[name]
    with pytest.raises(InputError, match=f"{name}.*{message}"):
        read(name, content)


@pytest.mark.parametrize(
    ("task", "row", "gold", "solutions"),
    [
        ("gsm8k", {"question": "q", "answer": "2 * 600\n#### 1,200"}, "1,200", 1),
        ("gsm-plus", {"question": "q", "solution": "Unknown.", "answer": "None"}, "None", 1),
        (
            "math",
            {"problem": "q", "solution": "\\boxed{1} no, \\boxed{\\frac{1}{2}}"},
            "\\frac{1}{2}",
            1,
        ),
        ("aime25", {"problem": "q", "answer": 70, "id": "0"}, "70", 0),
        (
            "prontoqa",
            {"question": "q", "answer": [{"text": "The answer is false.", "correct": True}]},
            "false",
            1,
        ),
        ("game24", {"Rank": 1, "Puzzles": "1 1 4 6"}, "24", 0),
    ],
)
def test_each_benchmark_keeps_its_gold_in_its_own_place(read, task, row, gold, solutions):
    (problem,) = read("row.jsonl", json.dumps(row), task)
    assert (problem.gold, len(problem.solutions)) == (gold, solutions)


def test_an_answer_that_the_grader_cannot_read_is_pointed_out(read, capsys):
    read("words.csv", "question,answer\nq,1\nCapital?,Paris\n", "gsm8k")
    assert "line 3: NumberGrader cannot read the answer 'Paris'" in capsys.readouterr().err
