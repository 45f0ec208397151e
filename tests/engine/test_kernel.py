"""The CUDA paths against the plain one. Without a GPU, Triton's interpreter runs the kernel."""

import random
from array import array

import pytest
import torch
from commands import run
from test_families import make

from branchwise.engine import graphs
from branchwise.engine.attention import Pending
from branchwise.engine.cache import CachedRunner
from branchwise.engine.slot_tables import SlotTables
from branchwise.engine.trie import Cursor, Meter
from branchwise.models.loading import Loading, load_model, pick_device

kernel = pytest.importorskip("branchwise.engine.kernel")
DEVICE = pick_device("auto")
pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning", "ignore::DeprecationWarning")


@pytest.fixture(autouse=True)
def graphs_anywhere(monkeypatch):
    """Without a GPU, a replay runs the step again on the tensors that it was recorded with."""
    if DEVICE.type != "cuda":
        monkeypatch.setattr(graphs.Graphs, "record", lambda _, work: work)


def runner_of(folder, paths, budget=1 << 22):
    runner = CachedRunner(load_model(folder, Loading(device_map=DEVICE), False), budget)
    runner.passes.fast_paths = [*paths]
    return runner


@torch.inference_mode()
def check(runner, folder):
    """Sequences with a shared prefix are read, and then decoded, forked and decoded again."""
    plain, shared = load_model(folder, with_lm_head=False), [*range(1, 36)]
    cursors = [Cursor([*shared, *rest], Meter()) for rest in ([], [40, 41, 42], [50])]
    for turn in range(4):
        found = runner.hidden(cursors)[:, 0].cpu()
        expected = [plain(torch.tensor([c.tokens])).last_hidden_state[0, -1] for c in cursors]
        torch.testing.assert_close(found, torch.stack(expected), atol=2e-4, rtol=0)
        cursors += [cursors[1].fork()] * (turn == 1)
        for number, cursor in enumerate(cursors):
            cursor.tokens.append(60 + number)
    return sum(cursor.meter.tokens for cursor in cursors[:3])


@pytest.mark.parametrize("family", ["gemma2", "gpt_oss"])  # windows, grouped heads, a cap, sinks
def test_the_kernel_and_graphs_agree_with_a_plain_pass(tmp_path, family):
    shape = {"num_attention_heads": 6, "hidden_size": 48}
    runner = runner_of(make(tmp_path, family, **shape), ["graphs", "kernel"])
    check(runner, tmp_path)
    assert runner.passes.checked == {("graphs", True), ("kernel", False)}


def test_they_agree_when_slots_are_evicted_and_pools_move(tmp_path, monkeypatch):
    monkeypatch.setattr("branchwise.engine.cache.FIRST_POOL_SLOTS", 1)
    for budget, least in ((1 << 22, 0), (1, 60)):
        runner = runner_of(make(tmp_path, "olmo2"), ["graphs", "kernel"], budget)
        assert check(runner, tmp_path) > least and len(runner.passes.fast_paths) == 2


@pytest.mark.parametrize("fault", ["other results", "failed"])
def test_a_path_that_differs_or_fails_gives_way(tmp_path, monkeypatch, capsys, fault):
    def broken(self, query, *_):
        return query.transpose(0, 1) if fault == "other results" else 1 / 0

    monkeypatch.setattr(kernel.KernelLayout, "attend", broken)
    check(runner := runner_of(make(tmp_path, "olmo2"), ["graphs", "kernel"]), tmp_path)
    assert not runner.passes.fast_paths and capsys.readouterr().err.count(fault) == 2


def test_tables_hold_each_sequence_while_others_come_and_go():
    rng, tables = random.Random(0), SlotTables(torch.device("cpu"))
    sequences = [array("i") for _ in range(60)]
    for _ in range(200):
        pending = []
        for slots in rng.sample(sequences, rng.randint(1, 12)):
            start = len(slots)
            slots.extend(rng.choices(range(999), k=rng.randint(1, 40)))
            pending.append(Pending(slots, start, len(slots)))
        for row, (slots, _, end) in zip(tables.extend(pending), pending, strict=True):
            assert tables.table[row, :end].tolist() == [*slots]


COMPILING = """
import triton
from triton.backends.compiler import GPUTarget
from branchwise.engine.kernel import attend_tile

types = ["*bf16"] * 3 + ["*i32", "*i64", "*bf16", "i32", "i32", "fp32", "fp32"]
for shape in ([2, 6, 128, 16, 32, 128, False, False], [8, 8, 64, 64, 32, 64, True, True]):
    signature = dict(zip(attend_tile.arg_names, types + ["constexpr"] * 8, strict=True))
    constants = dict(zip(attend_tile.arg_names[10:], shape))
    source = triton.compiler.ASTSource(attend_tile, signature, constants)
    compiled = triton.compile(source, target=GPUTarget("cuda", 90, 32))
    print(bool(compiled.asm["cubin"]) and compiled.metadata.shared < 100_000)
"""


@pytest.mark.slow
def test_the_kernel_compiles_for_an_h100(tmp_path):
    done = run("python", "-c", COMPILING, TRITON_INTERPRET=0, TRITON_CACHE_DIR=tmp_path)
    assert done.stdout.split() == ["True", "True"]
