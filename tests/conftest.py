import gc
import os
import sys

import dvc  # noqa: F401  (its logger keeps the streams of its import, and a test's own get closed)
import pytest
from hypothesis import settings

from branchwise.cli.main import main
from branchwise.runtime.process import tune_process, visible_devices

tune_process()
os.environ["LLAMA_ARG_THREADS"] = "1"  # its threads spin, and crawl beside another test
if not visible_devices():
    os.environ["TRITON_INTERPRET"] = "1"  # kernels then run on the CPU

settings.register_profile("seeded", derandomize=True, deadline=None, database=None, max_examples=40)
settings.load_profile("seeded")

LONGEST = ("test_two_workers", "test_new_weights")


def pytest_collection_modifyitems(items):
    """The longest tests start early, or one core would wait for the other at the end."""
    items.sort(key=lambda item: not item.name.startswith(LONGEST))


@pytest.fixture(autouse=True)
def _quick_collections():
    """Closing a model collects garbage, which would walk over all that was ever imported."""
    gc.collect()
    gc.freeze()


@pytest.fixture(scope="session")
def models(tmp_path_factory):
    """A function from an architecture to the folders of a tiny policy and of its verifier."""
    import tiny

    root = tmp_path_factory.mktemp("models")

    def folders(architecture="llama"):
        policy, verifier = root / architecture, root / f"{architecture}-verifier"
        if not policy.exists():
            tiny.make_verifier(verifier, tiny.make_policy(policy, architecture))
        return policy, verifier

    return folders


@pytest.fixture
def cli(monkeypatch, capsys, tmp_path):
    """The command line in this process, which saves importing torch again."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("branchwise.cli.main.tune_process", lambda: None)

    def cli(*arguments, status=0):
        monkeypatch.setattr(sys, "argv", ["branchwise", *map(str, arguments)])
        with pytest.raises(SystemExit) as ended:
            main()
        printed = capsys.readouterr()
        assert ended.value.code == status, printed.err
        return printed

    return cli


@pytest.fixture(scope="session")
def taught(tmp_path_factory):
    """A policy that has learned to answer 19, and a verifier for it."""
    import tiny

    from branchwise import Problem
    from branchwise.tasks.registry import TaskSettings, describe
    from branchwise.training.settings import SftSettings
    from branchwise.training.sft import fine_tune

    root = tmp_path_factory.mktemp("taught")
    base, policy = tiny.make_policy(root / "base", talkative=False), root / "policy"
    problems = [Problem(question, solutions=("The answer is 19.",)) for question in tiny.QUESTIONS]
    settings = SftSettings(steps=60, learning_rate=2e-2, precision="float32")
    fine_tune(
        base, problems, [], describe(TaskSettings()), settings, 0, policy, None, root / "work"
    )
    return policy, tiny.make_verifier(root / "verifier", policy)


ON_ONE_WORKER = [pytest.mark.slow, pytest.mark.xdist_group("smoke")]  # it takes minutes to make


@pytest.fixture(scope="session", params=[pytest.param("wheel", marks=ON_ONE_WORKER)])
def smoke(tmp_path_factory):
    from installing import installed_smoke, wheel

    return installed_smoke(wheel, tmp_path_factory)
