"""What can be shown of the GPU path without a GPU."""

import math
import re

import gpu
import pytest
import torch
from accelerate import FullyShardedDataParallelPlugin
from accelerate.utils.fsdp_utils import fsdp2_prepare_auto_wrap_policy
from commands import ROOT, run
from torch import distributed
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from transformers import GPT2Config, LlamaConfig, Qwen2Config

from branchwise import InputError
from branchwise.engine import attention
from branchwise.models.cards import Uncertainty
from branchwise.models.loading import load_model
from branchwise.stages.memory import check_memory, gigabytes_needed
from branchwise.training.loop import load_trainable, with_lora
from branchwise.training.settings import SftSettings
from branchwise.verifiers.model import Verifier
from branchwise.workspace.create import recipe_params, recipes
from branchwise.workspace.params import Params


@pytest.mark.slow
def test_the_doctor_passes():
    assert run("branchwise", "doctor").stdout.count("\nok ") >= 14


def test_the_doctor_names_a_broken_path(cli, monkeypatch):
    sound = attention.BlockLayout.mask
    monkeypatch.setattr(
        attention.BlockLayout, "mask", lambda *given: torch.zeros_like(sound(*given))
    )
    for name in ("doctor.train_policy", "doctor.train_verifier", "trainers.with_fsdp"):
        monkeypatch.setattr(f"branchwise.execution.{name}", lambda *_, **__: 1 / 0)
    monkeypatch.setattr("branchwise.execution.trainers.FIRST_STEPS", {"PPO": lambda _: math.nan})
    printed = cli("doctor", status=1).out
    assert "FAILED  float32, cached" in printed and "ok      float32, plain" in printed
    assert (
        "FAILED  training a policy: ZeroDivision" in printed and "FAILED  training, PPO" in printed
    )


@pytest.mark.filterwarnings("ignore:.*returned a view")  # which no trainer changes in place
def test_a_verifier_is_sharded_by_layer_and_trains_in_bfloat16(models):
    card = Verifier.load(models()[1]).card.model_copy(update={"uncertainty": Uncertainty()})
    verifier = Verifier(load_model(models()[0], with_lm_head=False), card)
    plugin = FullyShardedDataParallelPlugin(
        fsdp_version=2, auto_wrap_policy="transformer_based_wrap"
    )
    layers = [*filter(fsdp2_prepare_auto_wrap_policy(plugin, verifier), verifier.modules())]
    assert layers == [*verifier.backbone.layers]
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("GLOO_SOCKET_IFNAME", "lo")
        distributed.init_process_group("gloo", store=distributed.HashStore(), rank=0, world_size=1)
    try:
        for part in [*layers, verifier]:
            fully_shard(part, mp_policy=MixedPrecisionPolicy(param_dtype=torch.bfloat16))
        mean, spread = verifier(torch.tensor([[1, 2, 3]]))
        ((mean - 1).square().sum() + spread.square().sum()).backward()
        assert verifier.head.mean.weight.grad.full_tensor().abs().sum() > 0
    finally:
        distributed.destroy_process_group()


def test_the_benchmark_times_both_engines_on_the_same_searches(monkeypatch, capsys):
    small = {"hidden_size": 24, "intermediate_size": 16, "num_hidden_layers": 1, "vocab_size": 300}
    monkeypatch.setattr(gpu, "SHAPE", gpu.SHAPE | small)
    monkeypatch.setattr(gpu, "COMMON", gpu.COMMON | {"max_tokens": 4, "step_tokens": 2})
    monkeypatch.setattr(gpu, "PROMPT_TOKENS", 8)
    monkeypatch.setattr("sys.argv", ["gpu.py", "--problems", "2"])
    gpu.main()
    assert len(re.findall(r"\| 2 +(\| [1-9][\d,]* +){2}\|", capsys.readouterr().out)) == 2


def test_no_kernel_is_fetched_from_the_hub():
    script = "from branchwise import Solver; from transformers.integrations import hub_kernels; "
    script += "on = hub_kernels._kernels_enabled; print(on() if callable(on) else on)"
    assert run("python", "-c", script, USE_HUB_KERNELS=None).stdout == "False\n"


def test_shards_find_the_devices_that_no_variable_names(tmp_path, monkeypatch):
    (tmp_path / "nvidia-smi").write_text("#!/bin/sh\necho 0; echo 1\n")
    (tmp_path / "nvidia-smi").chmod(0o755)
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    monkeypatch.setenv("PATH", str(tmp_path), prepend=":")
    script = (
        "import os; from branchwise.runtime.shards import split; "
        "os.sched_getaffinity = lambda _: [0, 1]; "
        "split(2); os.write(1, os.environ.get('CUDA_VISIBLE_DEVICES', '').encode())"
    )
    assert sorted(run("python", "-c", script).stdout) == ["0", "1"]


def test_shards_on_one_gpu_know_that_they_share_its_memory():
    script = (
        "import os; from branchwise.runtime.shards import processes_on_a_device, split; "
        "os.sched_getaffinity = lambda _: range(3); "
        "split(3); os.write(1, b'%d' % processes_on_a_device())"
    )
    # The stage itself comes last, and is alone.
    assert run("python", "-c", script, CUDA_VISIBLE_DEVICES="0").stdout == "3331"


UVM = {"beam": 32, "width": 8, "root_width": 256, "merge": "none", "select": "thompson"}
ON_MATH = UVM | {"temperature": 1, "top_p": 0.98, "depth": 20}
SHIFTED = ON_MATH | {"depth": 50, "max_tokens": 4096}


@pytest.mark.parametrize(
    ("recipe", "search", "paper"),
    [
        ("gsm8k", "thompson", UVM | {"temperature": 0.7, "top_k": 50, "depth": 10}),
        ("math", "thompson", ON_MATH),
        ("math-rtn", "thompson", ON_MATH),
        ("aime25", "thompson", SHIFTED),
        ("minerva-math", "thompson", SHIFTED),
        ("gsm8k-iteration", "mcts-alpha", {"temperature": 1, "top_k": 100, "simulations": 5}),
        ("prontoqa", "mcts-alpha", {"temperature": 1, "top_k": 100, "c_init": 0.3}),
        ("alignment", "mcts-alpha", {"temperature": 1, "simulations": 10, "c_init": 3}),
    ],
)
def test_a_gpu_recipe_searches_as_its_paper_does(recipe, search, paper):
    assert Params.parse(recipe_params(recipe)).run(search).model_dump(include={*paper}) == paper


QWEN = Qwen2Config(
    **{"hidden_size": 1536, "intermediate_size": 8960, "num_hidden_layers": 28},
    **{"num_attention_heads": 12, "num_key_value_heads": 2, "tie_word_embeddings": True},
)
SMOL = {"vocab_size": 49152, "tie_word_embeddings": True}
SMOL_360M = LlamaConfig(
    **{"hidden_size": 960, "intermediate_size": 2560, "num_hidden_layers": 32},
    **{"num_attention_heads": 15, "num_key_value_heads": 5, **SMOL},
)
SMOL_1_7B = LlamaConfig(hidden_size=2048, intermediate_size=8192, num_hidden_layers=24, **SMOL)
ON_QWEN = ["gsm8k", "gsm-plus", "fetch-gsm8k", "prontoqa", "math", "math-rtn", "aime25"]


@pytest.mark.parametrize(
    ("recipe", "config", "devices"),
    [
        *((recipe, QWEN, 1) for recipe in [*ON_QWEN, "minerva-math"]),
        ("gsm8k-iteration", LlamaConfig(), 4),
        ("alignment", GPT2Config(), 1),
        ("gsm8k-1.7b-gpu", SMOL_1_7B, 1),
        ("mawps-rounds-gpu", SMOL_360M, 1),  # whose only training is in its rounds
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_gpu_recipe_states_its_memory(recipe, config, devices):
    stated = re.search(r"It needs (\d+) GB", recipes()[recipe].read_text())[1]
    needs = gigabytes_needed(Params.parse(recipe_params(recipe)), config, devices)
    assert math.ceil(max(needs.values())) == int(stated)


def test_a_model_that_cannot_fit_is_refused_by_its_configuration_alone(tmp_path):
    LlamaConfig(hidden_size=16384, intermediate_size=65536).save_pretrained(tmp_path)
    with pytest.raises(InputError, match=r"sft needs at least 2\d\d\d GB"):
        check_memory(Params.parse(recipe_params("gsm8k") | {"base": {"model": str(tmp_path)}}))


def test_an_adapter_trains_in_float32_on_a_base_in_bfloat16(models):
    settings = SftSettings(weights="bfloat16", lora={})
    model = with_lora(load_trainable(models()[0], settings), settings.lora, models()[0])
    kinds = {(weight.requires_grad, weight.dtype) for weight in model.parameters()}
    assert kinds == {(True, torch.float32), (False, torch.bfloat16)}


@pytest.mark.slow
def test_the_images_packages_resolve_to_a_set_that_works(tmp_path):
    (extras,) = re.findall(r'pip install.*branchwise\[(.*)\]"', (ROOT / "Dockerfile").read_text())
    (wanted := tmp_path / "wanted.in").write_text(f"branchwise[{extras}] @ {ROOT.as_uri()}")
    pinned = run(
        "uv", "pip", "compile", wanted, "--python-platform", "x86_64-manylinux_2_35"
    ).stdout
    versions = dict(re.findall(r"^([\w-]+)==(\S+)", pinned, re.MULTILINE))
    assert {"vllm", "triton", "prefect"} <= versions.keys() and versions["sqlalchemy"] < "2.1"
