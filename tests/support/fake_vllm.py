"""A stand-in for vLLM's engine, on a plain transformers model.

It records each call, which a slow test checks against the source of the pinned release.
"""

import importlib.util
import multiprocessing
import os
import sys
from types import ModuleType, SimpleNamespace

import pytest
import torch
from safetensors.torch import save_file

from branchwise.engine.runner import Runner
from branchwise.models.loading import load_model

LIVE = [  # the marks of a test on the real one
    pytest.mark.vllm,
    pytest.mark.slow,
    pytest.mark.skipif(not importlib.util.find_spec("vllm"), reason="needs vLLM"),
]
CALLS = []  # the name, and the positional and keyword arguments


def recorded(name, make):
    return lambda *args, **kwargs: CALLS.append((name, args, kwargs)) or make(*args, **kwargs)


class Engine:
    gives_states = True

    def __init__(self, name, max_model_len, speculative_config=None, **_):
        drafting = speculative_config and speculative_config["draft_model_config"]["hf_config"]
        self.layers = drafting["eagle_aux_hidden_state_layer_ids"] if drafting else []
        if self.layers and not self.gives_states:
            raise RuntimeError("Engine core initialization failed")
        self.context = max_model_len
        self.name, self.models, self.requests = name, {}, {}
        self.engine_core = SimpleNamespace(shutdown=recorded("shutdown", lambda: None))
        self.add_request = recorded("add_request", self._add)
        self.abort_request = recorded("abort_request", lambda names: [*map(self._drop, names)])

    def _drop(self, name):
        self.requests.pop(name, None)

    def _add(self, name, prompt, options, lora_request):
        folder = lora_request or self.name
        self.models[folder] = self.models.get(folder) or load_model(folder)
        rng = torch.Generator().manual_seed(options.get("seed", 0))
        self.requests[name] = self.models[folder], [*prompt["prompt_token_ids"]], options, rng

    def step(self):
        return [self._next(name, *request) for name, request in [*self.requests.items()]]

    def _next(self, name, model, tokens, options, rng):
        assert len(tokens) < self.context
        with Runner(model)._watching(self.layers) as seen:
            logprobs = model(torch.tensor([tokens])).logits[0].log_softmax(-1)
        if asked := options.get("extra_args", {}).get("kv_transfer_params"):
            save_file({"states": torch.stack(seen, dim=1)[asked["start"] :]}, asked["file"])
        last = logprobs[-1]
        token = last.argmax().item()
        if options["temperature"]:
            token = (last / options["temperature"]).softmax(-1).multinomial(1, generator=rng).item()

        def entries(row, wanted):
            return {one: SimpleNamespace(logprob=row[one].item()) for one in wanted}

        likeliest = last.topk(options.get("logprobs", 0)).indices.tolist()
        top = entries(last, [token, *likeliest])
        rivals = logprobs.topk(options.get("prompt_logprobs", 0)).indices.tolist()
        read = zip(logprobs, tokens[1:], rivals, strict=False)
        prompt = [None, *(entries(row, [own, *others]) for row, own, others in read)]
        tokens.append(token)
        options["max_tokens"] -= 1
        if finished := not options["max_tokens"]:
            self._drop(name)
        return SimpleNamespace(
            request_id=name,
            outputs=[SimpleNamespace(token_ids=[token], logprobs=[top], finish_reason=None)],
            prompt_logprobs=prompt,
            num_cached_tokens=0,
            finished=finished,
        )


def with_a_child(name, **options):
    """vLLM runs its core in a child process, which it forks unless told otherwise."""
    assert os.environ["VLLM_WORKER_MULTIPROC_METHOD"] == "spawn"
    (child := multiprocessing.get_context("spawn").Process(target=os.getpid)).start()
    child.join()
    assert child.exitcode == 0
    return SimpleNamespace(llm_engine=Engine(name, **options))


def install(monkeypatch):
    module = ModuleType("vllm")
    module.LLM = recorded("LLM", with_a_child)
    module.SamplingParams = recorded("SamplingParams", dict)
    module.LoRARequest = recorded("LoRARequest", lambda name, number, path: path)
    module.EngineDeadError = EOFError
    module.RequestOutputKind = SimpleNamespace(DELTA="DELTA")
    for name in ("vllm", "vllm.lora.request", "vllm.sampling_params", "vllm.v1.engine.exceptions"):
        monkeypatch.setitem(sys.modules, name, module)
