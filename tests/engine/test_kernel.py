"""The CUDA paths against the plain one. Without a GPU, Triton's interpreter runs the kernel."""

import random
from array import array

import pytest
import torch
from commands import run
from test_cpu import varied
from test_families import make

from branchwise.engine.attention import Pending
from branchwise.engine.blocks import FAMILIES, FusedBlock, fuse_blocks
from branchwise.engine.cache import CachedRunner
from branchwise.engine.cuda import graphs
from branchwise.engine.slot_tables import SlotTables
from branchwise.engine.trie import Cursor, Meter
from branchwise.models.loading import Loading, load_model, pick_device

kernel = pytest.importorskip("branchwise.engine.cuda.attention")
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


@pytest.mark.parametrize("family", ["gemma2", "gpt_oss"])
def test_they_agree_when_programs_share_a_sequences_keys(tmp_path, monkeypatch, family):
    monkeypatch.setattr(kernel, "LEAST_KEYS_A_PART", 64)  # three parts, of which some are empty
    monkeypatch.setattr(kernel, "MOST_KEYS", 16)
    check(runner := runner_of(make(tmp_path, family), ["graphs", "kernel"]), tmp_path)
    assert len(runner.passes.fast_paths) == 2


@pytest.mark.parametrize("family", FAMILIES)
def test_fused_blocks_agree_and_their_weights_stay_readable(models, tmp_path, monkeypatch, family):
    monkeypatch.setattr("branchwise.engine.cache.tune", lambda model, *_, **__: fuse_blocks(model))
    (plain := varied(models(family)[0])).save_pretrained(tmp_path)
    check(runner := runner_of(tmp_path, []), tmp_path)
    assert all(type(block.forward) is FusedBlock for block in runner.model.layers)
    expected = plain.base_model.state_dict()
    torch.testing.assert_close(runner.model.state_dict(), expected, check_device=False)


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


COMPILING = r"""
import re, subprocess, sys, triton
from triton.backends.compiler import GPUTarget
from branchwise.engine.cuda.attention import attend_tile, tile_shape

for kind, itemsize, size, longest, chip in [
    ("bf16", 2, 128, 1, 90), ("bf16", 2, 128, 99, 90), ("fp32", 4, 128, 99, 90),
    ("fp32", 4, 64, 99, 89), ("bf16", 2, 512, 99, 89),
]:
    types = [f"*{kind}"] * 3 + ["*fp32", "*i32", "*i64", f"*{kind}", *["i32"] * 4, "fp32", "fp32"]
    *tile, warps = tile_shape(4, longest, size, itemsize)
    shape = [2, 4, size, *tile, True, True, True]
    signature = dict(zip(attend_tile.arg_names, types + ["constexpr"] * 9, strict=True))
    constants = dict(zip(attend_tile.arg_names[len(types) :], shape))
    aligned = {(at,): [["tt.divisibility", 16]] for at in range(8)}
    source = triton.compiler.ASTSource(attend_tile, signature, constants, aligned)
    compiled = triton.compile(source, GPUTarget("cuda", chip, 32), {"num_warps": warps})
    open(sys.argv[1], "wb").write(compiled.asm["cubin"])
    usage = subprocess.check_output([triton.knobs.nvidia.cuobjdump.path, "-res-usage", sys.argv[1]])
    print(re.search(rb"STACK:(\d+)", usage)[1].decode(), compiled.metadata.shared)
"""


@pytest.mark.slow
def test_the_kernel_fits_the_registers_and_shared_memory_of_large_and_small_gpus(tmp_path):
    variables = {"TRITON_INTERPRET": 0, "TRITON_CACHE_DIR": tmp_path}
    done = run("python", "-c", COMPILING, tmp_path / "kernel.cubin", **variables)
    numbers = [*map(int, done.stdout.split())]
    stacks, shared = numbers[::2], numbers[1::2]
    assert len(stacks) == 5 and max(stacks) < 300 and max(shared) < 100_000, done.stdout
