import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from branchwise import InputError
from branchwise.files import atomic, load_table, read_versioned, write_json
from branchwise.journal import Journal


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
    pq.write_table(pa.table({"a": [1]}, metadata={"format_version": "2"}), tmp_path / "table")
    with pytest.raises(InputError, match="upgrade branchwise"):
        read_versioned(tmp_path / "card", 1)
    with pytest.raises(InputError, match="upgrade branchwise"):
        load_table(tmp_path / "table")
