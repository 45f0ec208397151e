"""The benchmarks' files, copied from the user's folder or downloaded from a fixed commit."""

import hashlib
import json
import shutil
import tarfile
import urllib.request
from pathlib import Path
from typing import IO, NamedTuple

from branchwise.errors import InputError
from branchwise.files import atomic, json_line

FILE_URL = "https://raw.githubusercontent.com/{repository}/{commit}/{path}"
ARCHIVE_URL = "https://codeload.github.com/{repository}/tar.gz/{commit}"
TIMEOUT_SECONDS = 60


class Upstream(NamedTuple):
    repository: str
    commit: str
    path: str
    sha256: str | None  # its first half; None for a folder of one-problem files, which are joined


BENCHMARK_FILES = {
    "gsm8k/train.jsonl": Upstream(
        "openai/grade-school-math",
        "3101c7d50724",
        "grade_school_math/data/train.jsonl",
        "17f347dc51477c50d4efb83959dbb7c5",
    ),
    "gsm8k/test.jsonl": Upstream(
        "openai/grade-school-math",
        "3101c7d50724",
        "grade_school_math/data/test.jsonl",
        "3730d312f6e3440559ace48831e51066",
    ),
    "mawps/all.jsonl": Upstream(
        "QwenLM/Qwen2.5-Math",
        "a45202bd16f1",
        "evaluation/data/mawps/test.jsonl",
        "00ffe31161be8623a3d36741830edbba",
    ),
    "svamp/SVAMP.json": Upstream(
        "arkilpatel/SVAMP", "689d7ccac74b", "SVAMP.json", "5be77703a6d891ae476d7c082787ad36"
    ),
    "math/train.jsonl": Upstream(
        "aiwaves-cn/agents", "e8c4e3c2d197", "src/agents/datasets/data/math/train/", None
    ),
    "math/test500.jsonl": Upstream(
        "hkust-nlp/simpleRL-reason",
        "cf1c7858bfc1",
        "examples/simplelr_math_eval/data/math500/test.jsonl",
        "35dc41080a3680858b27fa7e0533d2d5",
    ),
    "gsm-plus/testmini.jsonl": Upstream(
        "qtli/GSM-Plus",
        "3474129ec12f",
        "dataset/gsmplus_testmini.jsonl",
        "6653b4b941956da12ba0af2eae660800",
    ),
    "aime25/test.jsonl": Upstream(
        "inclusionAI/AReaL",
        "ea12141f2b18",
        "evaluation/data/aime25/test.jsonl",
        "b4e273c02d3e7fe1b74b59eae768fc82",
    ),
    "minerva-math/test.jsonl": Upstream(
        "QwenLM/Qwen2.5-Math",
        "a45202bd16f1",
        "evaluation/data/minerva_math/test.jsonl",
        "0e656b430d3a0a1dab6aa853f453ba38",
    ),
    "game24/train_dedup.jsonl": Upstream(
        "waterhorse1/LLM_Tree_Search",
        "5d48fdf31d1f",
        "tsllm/envs/game24/train_data/train_dedup.jsonl",
        "1281f4e3897a205a6499b66c5558723e",
    ),
    "game24/test_dedup.jsonl": Upstream(
        "waterhorse1/LLM_Tree_Search",
        "5d48fdf31d1f",
        "tsllm/envs/game24/train_data/test_dedup.jsonl",
        "c08d0d7e2f2b925c57c44f4f4865b81c",
    ),
    "alignment/instruction-data-with-preference.json": Upstream(
        "rasbt/LLMs-from-scratch",
        "28c65cdfbc33",
        "ch07/04_preference-tuning-with-dpo/instruction-data-with-preference.json",
        "305315abf14f65fa42c01a0877572f83",
    ),
    "prontoqa/train.jsonl": Upstream(
        "waterhorse1/LLM_Tree_Search",
        "5d48fdf31d1f",
        "tsllm/envs/prontoqa/train_data/train.jsonl",
        "96e7cfc25cc5c8b8db1d3565ec2938ce",
    ),
    "prontoqa/test.jsonl": Upstream(
        "waterhorse1/LLM_Tree_Search",
        "5d48fdf31d1f",
        "tsllm/envs/prontoqa/train_data/test.jsonl",
        "558fe89599eeb39918adc74e217d70c6",
    ),
    "prontoqa/all.jsonl": Upstream(
        "waterhorse1/LLM_Tree_Search",
        "5d48fdf31d1f",
        "tsllm/envs/prontoqa/train_data/all.jsonl",
        "cd62f197828e48918fe8120ef6b4db52",
    ),
}


def fetch(name: str, target: Path, source: Path | None) -> str:
    """Put one benchmark file in place, and say how. A file that is already there is kept."""
    if target.exists():
        return "already there"
    upstream = BENCHMARK_FILES[name]
    with atomic(target) as draft:
        if source:
            shutil.copyfile(_find(name, source), draft)
            return "copied" if _matches(draft, upstream) else "copied, but it differs from upstream"
        url = (FILE_URL if upstream.sha256 else ARCHIVE_URL).format(**upstream._asdict())
        try:
            with urllib.request.urlopen(url, timeout=TIMEOUT_SECONDS) as response:
                draft.write_bytes(response.read() if upstream.sha256 else _join(response, upstream))
        except (OSError, tarfile.TarError) as error:
            raise OSError(f"cannot download {url}: {error}; or use `fetch --from DIR`") from None
        if not _matches(draft, upstream):
            raise OSError(f"{url} does not have the expected checksum")
        return "downloaded"


def _find(name: str, source: Path) -> Path:
    """In a folder laid out like data/raw, or in one benchmark's folder of it."""
    benchmark, _, file = name.partition("/")
    path = source / file if source.resolve().name == benchmark else source / name
    if not path.is_file():
        raise InputError(f"{path}: no such file")
    return path


def _matches(file: Path, upstream: Upstream) -> bool:
    return hashlib.sha256(file.read_bytes()).hexdigest().startswith(upstream.sha256 or "")


def _join(archive: IO[bytes], upstream: Upstream) -> bytes:
    problems = {}
    with tarfile.open(fileobj=archive, mode="r|gz") as members:
        for member in members:
            _, inside, name = member.name.partition(f"/{upstream.path}")
            if inside and name.endswith(".json") and (content := members.extractfile(member)):
                problems[f"train/{name}"] = json.load(content)
    if not problems:
        raise OSError(f"the archive has nothing under {upstream.path}")
    rows = (problems[name] | {"unique_id": name} for name in sorted(problems))
    return "".join(map(json_line, rows)).encode()
