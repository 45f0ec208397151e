"""What makes a CPU fast, each against the plain way."""

import random
import shutil
from array import array

import pytest
import tiny
import torch
from commands import run
from peft import LoraConfig, get_peft_model
from scipy.linalg import hadamard
from test_engine import count_forwarded
from transformers import AutoConfig, AutoModelForCausalLM, LlamaConfig

from branchwise import InputError, Solver
from branchwise.engine.attention import BlockLayout, Pending, Scoring
from branchwise.engine.cache import CachedRunner
from branchwise.engine.cpu import elementwise, int8, products, simd, tuning
from branchwise.engine.cpu.attention import NativeLayout
from branchwise.engine.cpu.blocks import NativeBlock, fused_pools
from branchwise.engine.cpu.linear import PackedMatrix
from branchwise.engine.matrices import MatrixLayer
from branchwise.engine.slot_tables import SlotTables, runs_of
from branchwise.engine.speculation import Speculator
from branchwise.engine.survey import empty_pools
from branchwise.engine.trie import Cursor, Meter
from branchwise.models.adapters import is_plain_lora
from branchwise.models.loading import Loading, has_bfloat16, load_model, load_tokenizer, pick_dtype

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


def test_rotation_keeps_precision_beside_an_outlier():
    assert int8_error() < (0.015 if simd.HAS_VNNI else 0.025)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_rounding_agrees_with_a_plain_rotation(dtype):
    torch.manual_seed(0)
    rows = torch.randn(5, 100).to(dtype)
    integers, scales = int8.quantised(rows.split(3), 127, products.OFFSET)
    padded = torch.nn.functional.pad(rows.float(), (0, 28)).view(5, 2, 64)
    rotated = (padded @ torch.tensor(hadamard(64)).float() / 8).flatten(1)
    torch.testing.assert_close(scales, rotated.abs().amax(dim=1) / 127)
    assert (integers.float() - products.OFFSET - rotated / scales[:, None]).abs().max() < 0.501


@pytest.mark.skipif(not simd.HAS_AVX2, reason="needs AVX2")
@pytest.mark.parametrize(
    ("rows", "width", "outputs"), [(1, 64, 64), (3, 320, 192), (131, 8192, 64), (11, 128, 448)]
)
def test_both_products_give_the_exact_sums_even_of_the_largest_bytes(rows, width, outputs):
    torch.manual_seed(0)
    most = int8.LARGEST_WEIGHT
    inputs = torch.randint(256, (rows, width), dtype=torch.uint8)
    weights = torch.randint(-most, most + 1, (outputs, width), dtype=torch.int8)
    inputs[-1], weights[0], weights[-1] = 255, most, -most
    by_row, by_output = (2.0 ** torch.randint(-3, 3, (count,)) for count in (rows, outputs))
    sums = (inputs.long() - products.OFFSET) @ weights.long().T
    expected = sums.float() * by_row[:, None] * by_output
    ours = int8.PanelProduct(weights.clone(), by_output)
    assert torch.equal(ours(inputs, by_row), expected) and torch.equal(ours.weights(), weights)
    theirs = int8.OneDnnProduct(weights, by_output)  # which takes the offset back in float32
    torch.testing.assert_close(theirs(inputs, by_row), expected, rtol=1e-6, atol=256)
    assert torch.equal(theirs.weights(), weights)


def test_the_gate_agrees_over_the_whole_range_of_floats():
    gates = torch.tensor([[-1e30, -200, -88, -20, -1, 0, 1e-8, 0.3, 7, 88, 200, 1e30] * 7])
    elementwise.swiglu(torch.stack([gates, torch.ones_like(gates)], 1), found := gates.clone())
    torch.testing.assert_close(found, torch.nn.functional.silu(gates))


@pytest.mark.parametrize(("outputs", "width"), [(50, 64), (48, 66)])
def test_int8_takes_shapes_that_do_not_fill_panels(outputs, width):
    torch.manual_seed(0)
    weight, inputs = torch.randn(outputs, width), torch.randn(5, width)
    found, expected = int8.Int8Matrix(weight, None)(inputs), inputs @ weight.T
    assert (found - expected).norm() / expected.norm() < 0.03


@pytest.mark.slow
@pytest.mark.skipif(not simd.HAS_AVX2, reason="needs AVX2")
def test_the_kernels_agree_on_a_processor_with_only_avx2():
    older = {"NUMBA_CPU_NAME": "haswell", "NUMBA_CPU_FEATURES": "+avx,+avx2,+fma"}
    chosen = "both_products or outlier or plain_rotation or (native_attention and 1)"
    assert "passed" in run("python", "-m", "pytest", __file__, "-k", chosen, **older).stdout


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


@pytest.mark.parametrize("dtype", [None, "auto"])
def test_int8_is_the_default_only_for_a_large_model_of_a_known_family(
    models, any_size, monkeypatch, dtype
):
    monkeypatch.setattr(tuning, "HAS_AVX2", True)
    assert not Solver(models()[0], dtype=dtype).engine.policy.runner.int8
    assert not tuning.suits_int8(AutoConfig.for_model("gemma2"))
    monkeypatch.setattr(tuning, "LEAST_INT8_WIDTH", 32)
    assert [one.int8 for one in Solver(*models(), dtype=dtype).engine.runners] == [True, False]
    assert not Solver(models()[0], dtype="float32").engine.policy.runner.int8
    monkeypatch.setattr(tuning, "HAS_AVX2", False)
    assert not Solver(models()[0], dtype=dtype).engine.policy.runner.int8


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


@pytest.mark.slow
def test_damaged_kernels_are_compiled_again_and_torch_keeps_its_threads(tmp_path):
    code = (
        "import torch; from branchwise.engine.cpu.elementwise import swiglu;"
        "torch.set_num_threads(1); swiglu(torch.ones(1, 2, 1), out := torch.zeros(1, 1));"
        "print(f'{out.item():.3f}', torch.get_num_threads())"
    )
    for damaged in ("*.nbc", "*.nbi", None):
        found = run("python", "-c", code, NUMBA_CACHE_DIR=str(tmp_path), NUMBA_NUM_THREADS="2")
        assert found.stdout.split() == ["0.731", "1"]
        if damaged:
            (file,) = tmp_path.rglob(damaged)
            file.write_bytes(file.read_bytes()[: file.stat().st_size // 2])


@pytest.mark.parametrize("kind", [{}, {"use_rslora": True}, {"use_dora": True}])
@torch.no_grad()
def test_an_adapter_in_int8_is_its_merged_model_in_int8(models, any_size, tmp_path, kind):
    base, adapter, merged = (tmp_path / name for name in ("base", "adapter", "merged"))
    load_model(models()[0]).bfloat16().save_pretrained(base)
    config = LoraConfig(task_type="CAUSAL_LM", target_modules="all-linear", lora_alpha=24, **kind)
    adapted = get_peft_model(load_model(base), config)
    for weight in (w for name, w in adapted.named_parameters() if "lora_B" in name):
        weight.normal_(std=0.05)
    adapted.save_pretrained(adapter)
    adapted.merge_and_unload().save_pretrained(merged)
    logits = []
    for folder in (base, adapter, merged):
        load_tokenizer(models()[0]).save_pretrained(folder)
        runner = Solver(folder, dtype="int8").engine.policy.runner
        logits.append(runner.logits([Cursor(TOKENS, Meter())]))
    assert torch.equal(*logits[1:]) and not torch.allclose(*logits[:2], atol=0.01)
    assert is_plain_lora(adapter) == ("use_dora" not in kind)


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
