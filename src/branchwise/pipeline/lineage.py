"""A record, inside each model and result, of the data, settings, code and models that made it."""

import functools
from importlib.metadata import version
from pathlib import Path

from branchwise.files import fingerprint, write_json
from branchwise.pipeline import layout
from branchwise.pipeline.graph import read_stages
from branchwise.pipeline.params import read_yaml

FORMAT_VERSION = 1
LIBRARIES = ("branchwise", "torch", "transformers")


def record_lineage(name: str) -> None:
    """Inputs are named by their content, so that the same inputs give the same record."""
    stage = read_stages(Path())[name]
    inputs: dict[str, dict[str, str]] = {"data": {}, "models": {}, "code": {}}
    for path in map(Path, sorted(stage.deps)):
        kind = "code" if path.parts[0] in ("src", "stages", "plugins") else "data"
        inputs["models" if "models" in path.parts and kind == "data" else kind][path.as_posix()] = (
            fingerprint(path)
        )
    params = read_yaml(layout.PARAMS)
    record = {
        "format_version": FORMAT_VERSION,
        "stage": name,
        "settings": {
            key: functools.reduce(dict.get, key.split("."), params) for key in sorted(stage.params)
        },
        **inputs,
        "versions": {library: version(library) for library in LIBRARIES},
    }
    for output in filter(Path.is_dir, map(Path, stage.outs)):
        parts = list(output.iterdir())
        several = parts and all(part.is_dir() for part in parts)
        for folder in parts if several else [output]:
            write_json(folder / layout.LINEAGE, record)
