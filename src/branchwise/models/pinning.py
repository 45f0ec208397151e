"""A model folder whose weights are links into the Hub's cache, at one revision.

DVC ignores the links, so the weights are neither copied nor pushed. The folder's index names the
revision, and links that are missing, as in a clone, are made again when the model is needed.
"""

import json
import os
from pathlib import Path

from branchwise.files import PINNED, write_json

INDEX, WHOLE = "model.safetensors.index.json", "model.safetensors"


def pin(model: str, revision: str, folder: Path) -> bool:
    """Give `folder` that Hub model's weights. False if they are not in safetensors files."""
    from safetensors import safe_open

    snapshot = _downloaded(model, revision, "config.json").parent
    if (snapshot / WHOLE).is_file():
        with safe_open(snapshot / WHOLE, "pt") as tensors:
            files = dict.fromkeys(tensors.keys(), WHOLE)
    elif (snapshot / INDEX).is_file():
        files = json.loads((snapshot / INDEX).read_bytes())["weight_map"]
    else:
        return False
    named = {weight: PINNED + file for weight, file in files.items()}
    write_json(folder / INDEX, {"metadata": {"pinned": [model, revision]}, "weight_map": named})
    restore(folder)
    return True


def restore(folder: Path) -> None:
    """Make a pinned folder's missing links. Any other folder is left as it is."""
    index = json.loads((folder / INDEX).read_bytes()) if (folder / INDEX).is_file() else {}
    if not (pinned := index.get("metadata", {}).get("pinned")):
        return
    model, revision = pinned
    for name in {Path(file).name for file in index["weight_map"].values()}:
        if name.startswith(PINNED) and not (folder / name).exists():
            # Several processes may do this at once.
            draft = folder / f"{PINNED}{os.getpid()}.safetensors"
            draft.symlink_to(_downloaded(model, revision, name.removeprefix(PINNED)).absolute())
            draft.replace(folder / name)


def _downloaded(model: str, revision: str, file: str) -> Path:
    from huggingface_hub import hf_hub_download

    return Path(hf_hub_download(model, file, revision=revision))
