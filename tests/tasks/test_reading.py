"""Problem files as people really save them."""

import bz2
import gzip
import json
import lzma
import zipfile

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from branchwise import InputError, Problem
from branchwise.tasks.cells import Columns
from branchwise.tasks.reading import HubSource, read_problems
from branchwise.tasks.records import record_of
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
    "packed.jsonl.gz": gzip.compress(JSON_LINES.encode()),
    "packed.json.BZ2": bz2.compress(JSON_LINES.encode()),
    "packed.tsv.xz": lzma.compress(delimited("\t").encode()),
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
    "sheet.xlsx": ("", "not a spreadsheet"),
    "notes.docx": ("", "expected a .jsonl"),
    "cut.jsonl.gz": (gzip.compress(JSON_LINES.encode())[:-9], "cannot be unpacked"),
    "headerless.tsv": ("Nine and eight?\t17\n", "If the header is missing"),
    "thousands.csv": ("question;answer\nq;4.500\n", "line 2: .* ambiguous.*decimal=MARK"),
    "two.jsonl": ('{"question": "q", "answer": [1, 2]}', r"2 answers.*several=any"),
    "last.jsonl": ('{"question": "q", "choices": ["x", "y"], "answer": 2}', "gold_is="),
    "from-one.jsonl": ('{"question": "q", "choices": ["x", "y"], "answer": 1}\n' * 30, "none is 0"),
    "mixed.jsonl": (
        '{"question": "q", "choices": [1, 7], "answer": 1}\n'
        '{"question": "r", "choices": [1, 7], "answer": 7}\n',
        "line 2: some answers are an option's index and some its text",
    ),
    "run-on.csv": ("question,options,answer\nq,1 or 2,a\n", "cannot tell the options apart.*=none"),
    "letters.jsonl": ('{"question": "q", "choices": ["b", "a"], "answer": "a"}', "gold_is=letter"),
    "turns.jsonl": (
        json.dumps({"messages": [{"role": r, "content": "x"} for r in ["user", "assistant"] * 2]}),
        "asks in the turns user, assistant, user",
    ),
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


def test_an_answer_that_the_grader_cannot_read_stops_the_command(cli, tmp_path):
    (tmp_path / "words.csv").write_text("question,answer,solution\nq,1,1\nCapital?,Paris,Paris\n")
    for command in ("check", "grade", "curves"):
        said = cli(command, "words.csv", "--grader", "number", status=2)
        assert "line 3: NumberGrader cannot read the answer 'Paris'" in said.err
        assert not said.out


def turns(**texts):
    return [{"role": role, "content": text} for role, text in texts.items()]


CHOICE = "Which?\nA. red\nB. blue\nC. 1"
OPTIONS = ["red", "blue", "1"]


@pytest.mark.parametrize(
    ("row", "question", "gold"),
    [
        ({"options": OPTIONS, "answer": "(b)", "answer_index": 1}, CHOICE, "B"),
        ({"choices": OPTIONS, "answer": 1}, CHOICE, "B"),
        ({"choices": OPTIONS, "answer": "1"}, CHOICE, "C"),
        ({"Choices": str(OPTIONS), "label": "Blue"}, CHOICE, "B"),
        ({"options": ["A)red", "B)blue", "C)1"], "correct": "A"}, CHOICE, "A"),
        ({"choices": {"text": OPTIONS, "label": ["1", "2", "3"]}, "answerKey": "1"}, CHOICE, "A"),
        ({"options": dict(zip("ABCD", [*OPTIONS, None], strict=True)), "answer": "C"}, CHOICE, "C"),
        (dict(zip("ABC", OPTIONS, strict=True)) | {"answer": "B"}, CHOICE, "B"),
        ({f"Option {n}": o for n, o in enumerate(OPTIONS, 1)} | {"answer": "red"}, CHOICE, "A"),
        ({"options": "a ) red , b ) blue , c ) 1", "correct": "c"}, CHOICE, "C"),
        ({"a": 1, "b": 2, "c": 4, "d": 7, "answer": 7}, "Which?", "7"),
        ({"op1": 3, "op2": 4, "answer": 7}, "Which?", "7"),
        ({"passage": "Which", "context": {"title": []}, "answer": 7}, "Which?", "7"),
        ({"Passage": "Once.", "answer": True}, "Once.\nWhich?", "true"),
        ({"context": ["One.", "Two."], "final_answer": ["7"]}, "One.\nTwo.\nWhich?", "7"),
        ({"answer": 3, "target": 4}, "Which?", "3"),
        ({"solution": "34"}, "Which?", "34"),
        ({"reward_model": {"ground_truth": "5"}}, "Which?", "5"),
    ],
)
def test_every_part_of_a_question_reaches_the_model(read, row, question, gold):
    (problem,) = read("row.jsonl", json.dumps({"question": "Which?"} | row))
    assert (problem.question, problem.gold, problem.solutions) == (question, gold, ())


@pytest.mark.parametrize(
    ("row", "question"),
    [
        ({"messages": turns(user="Q?", assistant="So.\nThe answer is 4.")}, "Q?"),
        ({"prompt": turns(system="Be brief.", user="Q?"), "ground_truth": 4}, "Be brief.\n\nQ?"),
        ({"messages": turns(user=[{"type": "text", "text": "Q?"}]), "answer": 4}, "Q?"),
        ({"conversations": [{"from": "human", "value": "Q?"}], "answer": 4}, "Q?"),
        ({"instruction": "Add.", "input": "2, 2", "target": 4}, "Add.\n2, 2"),
    ],
)
def test_chats_and_instructions(read, row, question):
    (problem,) = read("row.jsonl", json.dumps(row))
    assert (problem.question, problem.gold) == (question, "4")


def test_settings_decide_what_is_ambiguous(read):
    german = "question;answer\nq;4.500\nr;1.234,5\n"
    assert [p.gold for p in read("de.csv", german, decimal=",")] == ["4500", "1234.5"]
    assert read("en.csv", german, decimal=".")[0].gold == "4.500"
    last = '{"question": "q", "choices": ["x", "y"], "answer": 2}'
    assert read("last.jsonl", last, gold_is="position")[0].gold == "B"
    assert read("last.jsonl", last, options="none")[0].question == "q"
    valued = '{"question": "q", "choices": ["3", "4"], "answer": "4"}'
    assert read("valued.jsonl", valued, "gsm8k")[0].gold == "4"
    two = '{"question": "q", "answer": ["UK", "Britain"]}'
    assert read("two.jsonl", two, several="parts")[0].gold == "UK, Britain"
    (either,) = read("two.jsonl", two, several="any")
    verdicts = load_task(TaskSettings(grader="text")).grade([either] * 2, ["britain", "Wales"])
    assert [verdict.correct for verdict in verdicts] == [True, False]


def test_a_column_of_prose_is_not_dropped_in_silence(read, capsys):
    row = {"question": "q", "answer": 1, "hint": "Count the legs of each one.", "level": "easy"}
    (problem,) = read("row.jsonl", json.dumps(row))
    told = capsys.readouterr().err
    assert "will not see the column 'hint'" in told and "level" not in told
    assert problem.data == {"hint": row["hint"], "level": "easy"}
    (problem,) = read("row.jsonl", json.dumps(row), template="{question} ({hint})")
    assert problem.question == f"q ({row['hint']})" and not capsys.readouterr().err


def test_a_float64_gold_that_a_float32_could_hold_keeps_its_digits(read, tmp_path):
    table = pa.table({"question": ["What is 1/32768?"], "answer": [2.0**-15]})
    pq.write_table(table, tmp_path / "made")
    assert float(read("problems.parquet", (tmp_path / "made").read_bytes())[0].gold) == 2.0**-15


def test_a_float32_gold_is_the_number_that_was_typed(read, tmp_path):
    golds = pa.array([2.7, 123456792.0], pa.float32())
    pq.write_table(pa.table({"question": ["q", "r"], "answer": golds}), tmp_path / "made")
    problems = read("problems.parquet", (tmp_path / "made").read_bytes())
    assert [problem.gold for problem in problems] == ["2.7", "123456792.0"]
    assert record_of("a row", {"answer": golds[0].as_py()}).cells == {"answer": 2.7}


def test_a_spreadsheet_with_a_title_and_an_empty_row(read, tmp_path):
    def cell(value):
        if isinstance(value, str):
            inner = f"<text:p>{value}</text:p>"
            return f'<table:table-cell office:value-type="string">{inner}</table:table-cell>'
        return f'<table:table-cell office:value-type="float" office:value="{value}"/>'

    rows = [["Quiz"], ["Question", "Answer"], ["q", 48], [""], ["r", 0.1 + 0.2]]
    table = "".join(f"<table:table-row>{''.join(map(cell, row))}</table:table-row>" for row in rows)
    with zipfile.ZipFile(tmp_path / "made", "w") as book:
        book.writestr("mimetype", "application/vnd.oasis.opendocument.spreadsheet")
        book.writestr("META-INF/manifest.xml", "<manifest:manifest/>")
        book.writestr("content.xml", f'<table:table table:name="One">{table}</table:table>')
    problems = read("book.ods", (tmp_path / "made").read_bytes())
    assert [(problem.question, problem.gold) for problem in problems] == [("q", "48"), ("r", "0.3")]
