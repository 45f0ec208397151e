"""Tables that are written and read in parts."""

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from branchwise import InputError, tables
from branchwise.tables import MappedRows, Table, having, load_table, outlines, write_table

ROWS = [
    {"question": f"Q{n // 3}", "split": "train" if n % 4 else "validation", "label": n % 2}
    | {"answer": None if n < 50 else "7", "tokens": [*range(n + 1)], "step_ends": [n + 1]}
    for n in range(100)
]


@pytest.fixture
def table(tmp_path, monkeypatch):
    monkeypatch.setattr(tables, "BYTES_A_GROUP", 2000)
    write_table(tmp_path / "t.parquet", iter(ROWS))
    return tmp_path / "t.parquet"


def test_a_table_is_written_in_groups_with_its_columns_own_types(table):
    file = pq.ParquetFile(table)
    assert (
        file.num_row_groups > 10 and file.schema_arrow.field("tokens").type.value_type == pa.int32()
    )
    assert load_table(table) == ROWS == [*Table(table)] and len(Table(table)) == 100


def test_no_column_is_dropped_in_silence(tmp_path):
    with pytest.raises(ValueError, match="no column for b"):
        write_table(tmp_path / "t.parquet", [{"a": "1"}, {"a": "1", "b": "2"}])
    assert not [*tmp_path.iterdir()]


def test_mapped_rows_are_the_tables_rows(table, tmp_path):
    write_table(empty := tmp_path / "empty.parquet", [])
    mapped = MappedRows([table, empty, table])
    assert [*mapped] == [{k: v for k, v in row.items() if k != "answer"} for row in ROWS * 2]
    held_out = having(mapped, "split", "validation")
    assert [row["length"] for row in outlines(held_out)] == [*range(1, 100, 4)] * 2
    assert held_out[1:3] == [mapped[4], mapped[8]]


def test_a_damaged_table_is_named(table):
    content = table.read_bytes()
    table.write_bytes(content[:10] + bytes(500) + content[510:])
    with pytest.raises(InputError, match=r"t\.parquet is damaged"):
        load_table(table)
