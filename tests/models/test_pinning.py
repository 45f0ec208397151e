"""A Hub model's weights, linked at one revision and not copied."""

import shutil

import huggingface_hub
import pytest
import torch
from commands import run

from branchwise.files import atomic, fingerprint
from branchwise.models import revisions
from branchwise.models.loading import load_model, load_tokenizer
from branchwise.training.base import copy_pretrained
from branchwise.training.settings import BaseSettings
from branchwise.workspace.create import init

NAME, FIRST, SECOND = "owner/tiny", "a" * 40, "b" * 40


@pytest.fixture(params=["5GB", "20KB"], ids=["whole", "sharded"])
def hub(request, models, tmp_path, monkeypatch):
    """The Hub's cache, with two revisions of a model. It returns the file that names the newest."""
    home = tmp_path / "cache/models--owner--tiny"
    for revision, architecture in ((FIRST, "llama"), (SECOND, "qwen2")):
        folder, policy = home / "snapshots" / revision, models(architecture)[0]
        load_model(policy).save_pretrained(folder, max_shard_size=request.param)
        load_tokenizer(policy).save_pretrained(folder)
    (home / "refs").mkdir()
    (home / "refs/main").write_text(FIRST)
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(home.parent))
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
    revisions.hub_revision.cache_clear()
    return home / "refs/main"


def stored(folder, **settings):
    with atomic(folder) as draft:
        copy_pretrained(BaseSettings(model=NAME, **settings), {}, draft)
    return [*folder.glob("*.safetensors")]


def test_lost_links_are_made_again_at_the_pinned_revision(hub, models, tmp_path):
    links = stored(base := tmp_path / "base")
    assert links and all(link.is_symlink() for link in links)
    before = fingerprint(base), revisions.weights_version(str(base))
    hub.write_text(SECOND)
    for link in links:
        link.unlink()
    assert (fingerprint(base), revisions.weights_version(str(base))) == before
    found, expected = (load_model(one).state_dict() for one in (base, models()[0]))
    torch.testing.assert_close(found, expected, rtol=0, atol=0)
    # A copy of the weights, as a bundle may hold, counts in the folder's hash.
    assert fingerprint(shutil.copytree(base, tmp_path / "copy")) != before[0]


def test_weights_are_copied_if_that_is_asked_for(hub, tmp_path):
    files = stored(tmp_path / "base", copy_weights=True)
    assert files and not any(file.is_symlink() for file in files)


@pytest.mark.slow
@pytest.mark.parametrize("hub", ["5GB"], indirect=True)
def test_dvc_leaves_the_links_alone(hub, tmp_path, monkeypatch):
    init(root := tmp_path / "workspace", "smoke")
    monkeypatch.chdir(root)
    (link,) = stored(root / "pinned")
    run("dvc", "add", "pinned")
    sizes = {file.stat().st_size for file in (root / ".dvc/cache").rglob("*")}
    assert link.is_symlink() and link.stat().st_size not in sizes
