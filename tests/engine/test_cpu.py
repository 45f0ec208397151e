"""What makes a CPU fast, each against the plain way."""

import os
import random
import shutil
import sys
from array import array

import pytest
import tiny
import torch
from commands import run
from test_engine import count_forwarded
from transformers import AutoConfig, AutoModelForCausalLM, LlamaConfig

from branchwise import InputError, Solver
from branchwise.engine.attention import BlockLayout, Pending, Scoring
from branchwise.engine.cache import CachedRunner
from branchwise.engine.cpu import int8, native, tuning
from branchwise.engine.cpu.attention import NativeLayout
from branchwise.engine.cpu.blocks import NativeBlock, fused_pools
from branchwise.engine.cpu.linear import PackedMatrix
from branchwise.engine.matrices import MatrixLayer
from branchwise.engine.slot_tables import SlotTables, runs_of
from branchwise.engine.speculation import Speculator
from branchwise.engine.survey import empty_pools
from branchwise.engine.trie import Cursor, Meter
from branchwise.models.loading import Loading, has_bfloat16, load_model, pick_dtype

CPU = torch.device("cpu")
TOKENS = [*range(5, 25)]


@pytest.fixture
def any_size(monkeypatch):
    monkeypatch.setattr(tuning, "LEAST_WEIGHTS", 0)


def varied(folder):
    """Norms and biases begin as ones and zeros, which would hide a mistake."""
    model = load_model(folder).requires_grad_(False)
    torch.manual_seed(0)
    for weight in (weight for weight in model.parameters() if weight.ndim == 1):
        weight += 0.3 * torch.randn_like(weight)
    return model


@pytest.mark.parametrize("architecture", tiny.CACHEABLE)
@torch.inference_mode()
def test_a_tuned_model_agrees_and_its_weights_stay_readable(models, any_size, architecture):
    plain = varied(models(architecture)[0])
    runner = CachedRunner(model := varied(models(architecture)[0]), 1 << 20)
    assert isinstance(model.lm_head, MatrixLayer)
    fused = [one for one in model.modules() if isinstance(one.forward, NativeBlock)]
    assert len(fused) == (0 if architecture == "gpt2" else 2)
    found = runner.logits([Cursor(TOKENS, Meter())], len(TOKENS))
    torch.testing.assert_close(found, plain(torch.tensor([TOKENS])).logits, atol=1e-4, rtol=1e-4)
    torch.testing.assert_close(model.state_dict(), plain.state_dict(), atol=0, rtol=0)
    assert runner.passes.fast_paths == ["native"]


@pytest.mark.parametrize("architecture", ["qwen2", "qwen3", "gpt2"])
@torch.inference_mode()
def test_int8_stays_near_float32_and_its_weights_stay_readable(models, any_size, architecture):
    plain = varied(models(architecture)[0])
    runner = CachedRunner(model := varied(models(architecture)[0]), 1 << 20, int8=True)
    found = runner.logits([Cursor(TOKENS, Meter())], len(TOKENS))
    expected = plain(torch.tensor([TOKENS])).logits
    assert 1e-4 < (found - expected).norm() / expected.norm() < 0.08
    torch.testing.assert_close(model.state_dict(), plain.state_dict(), atol=0.02, rtol=0)


@pytest.mark.skipif(not has_bfloat16(CPU), reason="needs a processor with bfloat16")
def test_bfloat16_is_packed_too():
    layer, inputs = torch.nn.Linear(256, 256).requires_grad_(False), torch.randn(5, 256)
    found = PackedMatrix(layer.weight.bfloat16(), layer.bias.bfloat16())(inputs.bfloat16())
    torch.testing.assert_close(found.float(), layer(inputs), atol=0.05, rtol=0.02)


def int8_error():
    torch.manual_seed(0)
    layer, inputs = torch.nn.Linear(320, 256).requires_grad_(False), torch.randn(20, 320)
    inputs[:, 7] = 100
    found = int8.Int8Matrix(layer.weight, layer.bias)(inputs)
    return float((found - layer(inputs)).norm() / layer(inputs).norm())


def test_rotation_keeps_precision_beside_an_outlier_with_or_without_a_compiler(monkeypatch):
    assert (error := int8_error()) < 0.025
    monkeypatch.setattr(int8, "library", lambda: None)
    assert int8_error() == pytest.approx(error, rel=0.01)
    monkeypatch.setattr(int8, "ROTATED_TOGETHER", 1)
    assert error < 0.8 * int8_error()


@pytest.mark.skipif(not torch.cpu.get_capabilities().get("avx2"), reason="needs AVX2")
@pytest.mark.parametrize(
    ("rows", "width", "outputs"), [(1, 4, 16), (3, 320, 48), (8, 8192, 32), (131, 36, 400)]
)
def test_both_products_give_the_exact_sums_even_of_the_largest_bytes(rows, width, outputs):
    torch.manual_seed(0)
    inputs = torch.randint(256, (rows, width), dtype=torch.uint8)
    weights = torch.randint(-63, 64, (outputs, width), dtype=torch.int8)
    inputs[-1], weights[0], weights[-1] = 255, 63, -63
    bias = torch.randint(-999, 999, (outputs,)).float()
    expected = (inputs.long() @ weights.long().T).float() + bias
    for product in (int8.PanelProduct(weights, bias), int8.OneDnnProduct(weights, bias)):
        assert torch.equal(product(inputs), expected)
        assert torch.equal(product.weights(), weights)


@pytest.mark.parametrize(("outputs", "width"), [(50, 64), (48, 66)])
def test_int8_takes_shapes_that_do_not_fill_panels(outputs, width):
    torch.manual_seed(0)
    weight, inputs = torch.randn(outputs, width), torch.randn(5, width)
    found, expected = int8.Int8Matrix(weight, None)(inputs), inputs @ weight.T
    assert (found - expected).norm() / expected.norm() < 0.03


@pytest.mark.slow
def test_int8_does_not_overflow_on_a_processor_without_vnni():
    code = "import test_cpu as t; t.int8.has_vnni = lambda: {}; print(t.int8_error())"
    older = {"ONEDNN_MAX_CPU_ISA": "AVX2", "PYTHONPATH": os.pathsep.join(sys.path)}
    careful, careless = (run("python", "-c", code.format(b), **older).stdout for b in (False, True))
    assert float(careful) < 0.025 < float(careless)


@pytest.mark.parametrize("seed", range(12))
def test_native_attention_agrees_and_gives_a_token_the_same_in_any_batch(seed):
    rng, free = random.Random(seed), iter(random.Random(0).sample(range(999), 999))
    torch.manual_seed(seed)
    key_heads, groups, size = rng.randint(1, 3), rng.choice([1, 3, 7, 20]), rng.choice([6, 64])
    pending = []
    for _ in range(rng.randint(1, 12)):
        known = rng.choice(pending).slots[: rng.randint(0, 60)] if pending else array("i")
        slots = known + array("i", [next(free) for _ in range(rng.randint(1, 40))])
        pending.append(Pending(slots, rng.randrange(len(known), len(slots)), len(slots)))
    pool = torch.randn(999, 2, key_heads, size).to(rng.choice([torch.float32, torch.bfloat16]))
    query = 3 * torch.randn(key_heads * groups, sum(p.end - p.start for p in pending), size)
    sinks = rng.choice([None, torch.randn(len(query))])
    scoring = Scoring(size**-0.5, rng.choice([None, 5]), rng.choice([None, 2.0]), sinks)

    def natively(pending, query):
        tables = SlotTables(CPU)
        runs = runs_of(pending, tables.extend(pending))
        return NativeLayout(tables.table, runs, None, [pool]).attend(query, pool, scoring)

    found = natively(pending, query)
    expected = BlockLayout(pending, [pool]).attend(query, pool, scoring)
    torch.testing.assert_close(found, expected, atol=2e-5, rtol=0)
    last = pending[-1]._replace(start=pending[-1].end - 1)
    assert torch.equal(natively([last], query[:, -1:]), found[-1:])


@torch.inference_mode()
def test_in_int8_a_sequence_has_the_same_logits_alone_in_a_batch_and_token_by_token(tmp_path):
    shape = {"hidden_size": 256, "intermediate_size": 320, "num_hidden_layers": 2}
    config = LlamaConfig(**shape, num_attention_heads=4, num_key_value_heads=2, vocab_size=300)
    torch.manual_seed(0)
    tiny.AutoModelForCausalLM.from_config(config).bfloat16().save_pretrained(tmp_path)
    runner = CachedRunner(load_model(tmp_path, Loading("auto")), 1 << 22, int8=True)
    together = runner.logits([Cursor(TOKENS[n:], Meter()) for n in (3, 0, 1)])[1]
    runner.clear()
    stepwise = [runner.logits([Cursor(TOKENS[:end], Meter())]) for end in range(1, 21)]
    assert torch.equal(stepwise[-1][0], together)


def test_without_a_compiler_it_says_so_once_and_gives_the_same_answers(models, monkeypatch, capsys):
    def solutions():
        result = Solver(*models(), max_tokens=12).solve(tiny.QUESTIONS[0])
        return [one.solution for one in result.candidates]

    fast = solutions()
    monkeypatch.setenv("CC", "false")
    native.library.cache_clear()
    try:
        assert solutions() == fast and capsys.readouterr().err.count("C compiler") == 1
    finally:
        native.library.cache_clear()


def test_auto_is_int8_only_for_a_large_model_of_a_known_family(models, any_size, monkeypatch):
    monkeypatch.setattr(tuning, "has_vnni", lambda: True)
    assert not Solver(models()[0], dtype="auto").engine.policy.runner.int8
    assert not tuning.suits_int8(AutoConfig.for_model("gemma2"))
    monkeypatch.setattr(tuning, "LEAST_INT8_WIDTH", 32)
    assert [one.int8 for one in Solver(*models(), dtype="auto").engine.runners] == [True, False]
    monkeypatch.setattr(tuning, "has_vnni", lambda: False)
    assert not Solver(models()[0], dtype="auto").engine.policy.runner.int8


def test_guesses_follow_the_longest_match_and_go_where_they_are_likeliest():
    (guesser := Speculator()).learn([1, 2, 3, 4, 5, 6, 7, 9, 3, 8])
    # After 1 2 3 4 the chances are 0.8, 0.64, 0.51 and 0.41. After a lone 3 they are 0.3.
    assert guesser.guesses([[1, 2, 3, 4], [0, 3], [0]], 3) == [[5, 6, 7], [], []]
    assert guesser.guesses([[1, 2, 3, 4], [0, 3], [0]], 6) == [[5, 6, 7, 9, 3], [8], []]


@pytest.mark.parametrize("search", [{"method": "greedy"}, {"method": "sample", "n": 3}, {}])
@pytest.mark.parametrize("cache_mb", [None, 0.05])
def test_guesses_change_no_result_and_save_passes(taught, search, cache_mb):
    found, passes = [], []
    for free_rows in (0, 12):
        solver = Solver(*taught, batch=1, free_rows=free_rows, cache_mb=cache_mb, **search)
        passes.append(count_forwarded(solver.engine.policy.runner))
        results = solver.solve_many(tiny.QUESTIONS[:4])
        found.append([([c.solution for c in r.candidates], r.tokens.sampled) for r in results])
    assert found[0] == found[1] and len(passes[1]) < len(passes[0])


@torch.inference_mode()
def test_a_callers_autocast_does_not_reach_the_kernels(models):
    expected = CachedRunner(load_model(models()[0]), 1 << 20).hidden([Cursor(TOKENS, Meter())])
    runner = CachedRunner(load_model(models()[0]), 1 << 20)
    with torch.autocast("cpu", torch.bfloat16):
        assert torch.equal(runner.hidden([Cursor(TOKENS, Meter())]), expected)


def test_auto_loads_in_bfloat16_where_the_processor_has_it():
    is_half = pick_dtype("auto", CPU) == "bfloat16"
    assert is_half == bool(torch.cpu.get_capabilities().get("avx512_bf16"))


@pytest.mark.skipif(not int8.has_vnni(), reason="without VNNI, weights have only 7 bits")
@torch.inference_mode()
def test_int8_stays_near_float32_beside_an_outlier(monkeypatch):
    torch.manual_seed(0)
    inputs = torch.randn(1, 5, 256)
    inputs[..., 7] = 100
    errors = []
    for together in (1, 64):
        monkeypatch.setattr(int8, "ROTATED_TOGETHER", together)
        torch.manual_seed(1)
        expected = (layer := torch.nn.Linear(256, 256))(inputs)
        found = int8.Int8Matrix(layer.weight.detach(), layer.bias.detach())(inputs)
        errors.append(float((found - expected).norm() / expected.norm()))
    assert errors[1] < 0.015 and errors[1] < 0.7 * errors[0]


@pytest.mark.parametrize("share", [0, 0.5])
def test_a_damaged_kernel_file_is_built_again(tmp_path, monkeypatch, share):
    (source := tmp_path / "k.c").write_text("int seven(void) { return 7; }")
    monkeypatch.setattr(native, "SOURCE", source)
    monkeypatch.setattr(native, "user_cache_path", lambda _: tmp_path / "first")
    if not native.library.__wrapped__():
        pytest.skip("needs a C compiler")
    (built,), folder = (tmp_path / "first").iterdir(), tmp_path / "second"
    folder.mkdir()
    (folder / built.name).write_bytes(built.read_bytes()[: int(share * built.stat().st_size)])
    monkeypatch.setattr(native, "user_cache_path", lambda _: folder)
    assert native.library.__wrapped__().seven() == 7


@pytest.mark.parametrize("architecture", ["qwen3", "smollm3"])
@pytest.mark.parametrize("tied", [False, True])
@torch.inference_mode()
def test_int8_from_a_mapped_file_is_int8_from_float32(any_size, tmp_path, architecture, tied):
    shape = tiny.CONFIGS[architecture] | {"hidden_size": 128, "intermediate_size": 256}
    config = AutoConfig.for_model(architecture, vocab_size=300, tie_word_embeddings=tied, **shape)
    AutoModelForCausalLM.from_config(config).bfloat16().save_pretrained(tmp_path)
    lean, plain = (load_model(tmp_path, Loading(dtype)) for dtype in ("auto", "float32"))
    assert [p.shape for p in fused_pools(lean)] == [p.shape for p in empty_pools(plain)]
    found, expected = (
        CachedRunner(model, 1 << 20, int8=True).logits([Cursor(TOKENS, Meter())], len(TOKENS))
        for model in (lean, plain)
    )
    assert torch.equal(found, expected)
    assert lean.get_input_embeddings().weight.dtype == torch.bfloat16


def test_a_model_that_cannot_fit_is_refused_before_it_loads(models, tmp_path):
    folder = shutil.copytree(models()[0], tmp_path / "huge")
    AutoConfig.from_pretrained(folder, hidden_size=1 << 20, head_dim=1 << 18).save_pretrained(
        folder
    )
    with pytest.raises(InputError, match=r"need at least \d+\.\d GB, and this machine has"):
        Solver(folder, device="cpu").load()


def test_int8_keeps_what_was_merged_into_a_tied_embedding(any_size, tmp_path):
    config = AutoConfig.for_model("llama", tie_word_embeddings=True, **tiny.CONFIGS["llama"])
    AutoModelForCausalLM.from_config(config).save_pretrained(tmp_path)
    model = load_model(tmp_path)
    merged = model.get_input_embeddings().weight.data.add_(1).clone()
    tuning.tune(model, int8=True, fuse=True)
    assert torch.equal(model.get_input_embeddings().weight, merged)
