import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from branchwise import InputError
from branchwise.files import atomic, read_jsonl, read_versioned, write_json
from branchwise.journal import Journal, journal_beside
from branchwise.reports import tables
from branchwise.tables import load_table, write_table


def test_a_failed_write_leaves_the_earlier_output_whole(tmp_path):
    write_json(tmp_path / "out", 1)
    with pytest.raises(OSError), atomic(tmp_path / "out") as draft:
        draft.write_text("half")
        raise OSError
    assert [(path.name, path.read_text()) for path in tmp_path.iterdir()] == [("out", "1\n")]


def test_a_journal_drops_a_cut_line_and_anothers_work(tmp_path):
    path = tmp_path / "journal"
    journal = Journal(path, "job")
    for index in (2, 0, 1):
        journal.add(index, {"n": index})
    path.write_bytes(path.read_bytes()[:-3])
    resumed = Journal(path, "job")
    assert 1 not in resumed
    resumed.add(1, {"n": 1})
    assert [row["n"] for row in Journal(path, "job")] == [0, 1, 2]
    assert len(Journal(path, "another job")) == 0


def test_a_later_format_is_refused_and_not_misread(tmp_path):
    write_json(tmp_path / "card", {"format_version": 2})
    pq.write_table(pa.table({"a": [1]}, metadata={"format_version": "3"}), tmp_path / "table")
    with pytest.raises(InputError, match="upgrade branchwise"):
        read_versioned(tmp_path / "card", 1)
    with pytest.raises(InputError, match="upgrade branchwise"):
        load_table(tmp_path / "table")


def test_an_output_has_one_writer_and_anothers_progress_is_set_aside(tmp_path, capsys):
    output = tmp_path / "out.jsonl"
    with pytest.raises(KeyboardInterrupt), journal_beside(output) as partial:
        Journal(partial, "first").add(0, {"n": 0})
        with pytest.raises(InputError, match="another run is writing"), journal_beside(output):
            pass
        raise KeyboardInterrupt
    with journal_beside(output) as partial:
        assert len(Journal(partial, "second")) == 0
    (aside,) = tmp_path.iterdir()
    assert aside.name in capsys.readouterr().err
    assert list(Journal(aside.rename(partial), "first")) == [{"n": 0}]


def test_a_damaged_or_foreign_output_is_named(tmp_path):
    write_table(cut := tmp_path / "cut.parquet", [{"round": 1}])
    cut.write_bytes(cut.read_bytes()[:-9])
    pq.write_table(pa.table({"a": [1]}), foreign := tmp_path / "foreign.parquet")
    (rows := tmp_path / "rows.jsonl").write_text('{"a": 1}\n{"a"')
    for read, path, message in (
        (load_table, cut, "cut.parquet is damaged"),
        (load_table, foreign, "not written by branchwise"),
        (read_jsonl, rows, "rows.jsonl is damaged"),
    ):
        with pytest.raises(InputError, match=message):
            read(path)


def test_a_models_escapes_reach_no_table():
    for written in (tables.markdown, tables.as_csv):
        text = written([["answer"], ["\x1b]0;title\x07 \x9b2J"]])
        assert "x1b]0;title" in text and not {*text} & {*"\x1b\x07\x9b"}


def test_a_journal_that_is_damaged_inside_has_those_items_done_again(tmp_path):
    journal = Journal(path := tmp_path / "journal", "job")
    for index in range(100):
        journal.add(index, {"text": "x" * 100})
    with path.open("r+b") as file:
        file.seek(4096)
        file.write(bytes(4096))
    again = Journal(path, "job")
    assert 30 < len(again.todo(100)) < 40
    again.fill(100, "again", lambda todo: ((at, {"text": "y"}) for at in range(len(todo))))
    assert len([*Journal(path, "job")]) == 100
