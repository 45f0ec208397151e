import hashlib
import io
import json
import tarfile

import pytest
from servers import serving

from branchwise.tasks import download as fetching
from branchwise.tasks.download import Upstream, fetch

CONTENT = b'{"question": "q"}\n'


@pytest.fixture
def upstream(monkeypatch):
    """What a local stand-in for the upstream host serves, by path."""
    served = {}
    files = {
        "set/file": Upstream("o/r", "c", "file", hashlib.sha256(CONTENT).hexdigest()[:32]),
        "set/folder": Upstream("o/r", "c", "data/", None),
    }
    monkeypatch.setattr(fetching, "BENCHMARK_FILES", files)
    with serving(lambda path, _: (200, served[path]) if path in served else (404, b"")) as url:
        monkeypatch.setattr(fetching, "FILE_URL", url + "/{repository}/{commit}/{path}")
        monkeypatch.setattr(fetching, "ARCHIVE_URL", url + "/{repository}/{commit}")
        yield served


def test_a_download_is_kept_only_if_its_checksum_is_right(upstream, tmp_path):
    target = tmp_path / "file"
    with pytest.raises(OSError, match="404"):
        fetch("set/file", target, None)
    upstream["/o/r/c/file"] = b"changed"
    with pytest.raises(OSError, match="checksum"):
        fetch("set/file", target, None)
    upstream["/o/r/c/file"] = CONTENT
    assert [fetch("set/file", target, None) for _ in "12"] == ["downloaded", "already there"]
    assert target.read_bytes() == CONTENT


def test_a_folder_of_one_problem_files_is_joined(upstream, tmp_path):
    with tarfile.open(fileobj=(archive := io.BytesIO()), mode="w:gz") as members:
        for name in ("r-c/data/b/1.json", "r-c/other/2.json", "r-c/data/a/3.json"):
            member = tarfile.TarInfo(name)
            member.size = len(CONTENT)
            members.addfile(member, io.BytesIO(CONTENT))
    upstream["/o/r/c"] = archive.getvalue()
    fetch("set/folder", tmp_path / "joined", None)
    rows = map(json.loads, (tmp_path / "joined").read_text().splitlines())
    assert [row["unique_id"] for row in rows] == ["train/a/3.json", "train/b/1.json"]


def test_a_copy_says_if_it_differs_from_upstream(upstream, tmp_path):
    (tmp_path / "set").mkdir()
    (tmp_path / "set/file").write_bytes(CONTENT)
    assert fetch("set/file", tmp_path / "a", tmp_path) == "copied"
    (tmp_path / "set/file").write_bytes(CONTENT * 2)
    assert "differs" in fetch("set/file", tmp_path / "b", tmp_path / "set")
