"""Which version of a Hub model a name stands for. `owner/name@REVISION` pins one."""

import functools
import re
from contextlib import suppress
from pathlib import Path

from branchwise.files import fingerprint, is_content
from branchwise.models.pinning import restore

_HUB_ID = re.compile(r"(\w[\w.-]*(?:/[\w.-]+)?)(?:@([\w./-]+))?")
_CARDS = ("branchwise.json", "origin.json", "README.md")
_LOADED_FILES = ["*.json", "*.safetensors", "*.model", "*.txt", "*.jinja", "*.tiktoken", "*.py"]


def is_hub_id(name: str) -> bool:
    return bool(_HUB_ID.fullmatch(name))


def means_the_hub(name: str | Path) -> bool:
    """Only "name" or "owner/name" does, where neither is a folder. All else is meant as a path."""
    path = Path(name)
    is_local = path.exists() or bool(path.parent.name and path.parent.is_dir())
    return is_hub_id(str(name)) and not is_local


@functools.cache
def hub_revision(name: str) -> str | None:
    """The commit that loading it now would get. None if neither the Hub nor its cache knows."""
    from huggingface_hub import hf_hub_download

    if found := _HUB_ID.fullmatch(name):
        for file in ("config.json", "adapter_config.json"):
            with suppress(OSError, ValueError):
                return Path(hf_hub_download(found[1], file, revision=found[2])).parent.name
    return None


def small_file(name: str, file: str) -> bytes:
    """Of a model in a folder or on the Hub; empty if it has none, or cannot be found."""
    from huggingface_hub import hf_hub_download

    path, found = Path(name), _HUB_ID.fullmatch(name)
    with suppress(OSError, ValueError):
        if found and means_the_hub(name):
            return Path(hf_hub_download(found[1], file, revision=found[2])).read_bytes()
        return (path / file).read_bytes()
    return b""


def located(name: str | Path) -> str | Path:
    """A name that transformers takes. For a pinned model, that is its folder in the Hub's cache."""
    restore(Path(name))
    found = _HUB_ID.fullmatch(str(name))
    if not (found and found[2]) or Path(name).exists():
        return name
    from huggingface_hub import snapshot_download

    return str(snapshot_download(found[1], revision=found[2], allow_patterns=_LOADED_FILES))


TRUST_VARIABLE = "BRANCHWISE_TRUSTS_BASE"  # the folders that `base.trust_remote_code` covers


def model_version(name: str, root: Path = Path(), memo: Path | None = None) -> str | None:
    """A hash of the model's folder, or else its revision on the Hub."""
    return fingerprint(root / name, memo=memo) if (root / name).is_dir() else hub_revision(name)


def weights_version(name: str, memo: Path | None = None) -> str | None:
    """The same, without the cards, which say what a model is for and change no draw."""
    if not Path(name).is_dir():
        return hub_revision(name) or name
    files = sorted(filter(is_content, Path(name).iterdir()))
    return fingerprint([(f.name, fingerprint(f, memo=memo)) for f in files if f.name not in _CARDS])
