"""One engine of engines.py, which answers a request for each line that it reads.

A rival's process imports nothing of branchwise, so its memory is its own.
"""

import json
import os
import re
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

Row = dict[str, Any]
Answer = Callable[[Row], tuple[int, int]]  # the tokens that were sampled, and those computed apart


def branchwise(model: str, task: str) -> Answer:
    from branchwise import Solver
    from branchwise.runtime.process import tune_process

    tune_process()
    solver = Solver(model, task=json.loads(task), method="sample")

    def answer(request: Row) -> tuple[int, int]:
        search = request["search"]
        if not search["temperature"]:
            search = {"method": "greedy", "max_tokens": search["max_tokens"]}
        results = solver.variant(**search).solve_many(request["questions"])
        encode = solver.engine.policy.codec.solution
        paths = [
            (at, *encode(one.solution)) for at, r in enumerate(results) for one in r.candidates
        ]
        prefixes = {hash(path[: end + 1]) for path in paths for end in range(1, len(path))}
        return sum(result.tokens.sampled for result in results), len(prefixes)

    return answer


def openvino(folder: str) -> Answer:
    import numpy as np
    import openvino as ov
    import openvino_genai as genai

    scheduler = genai.SchedulerConfig()
    scheduler.enable_prefix_caching, scheduler.max_num_batched_tokens = True, 512
    properties = {"DYNAMIC_QUANTIZATION_GROUP_SIZE": 320}  # as fast as any of five set-ups
    if json.loads(Path(folder, "config.json").read_bytes())["hidden_size"] % 320:
        properties = {"DYNAMIC_QUANTIZATION_GROUP_SIZE": 256}
    pipeline = genai.ContinuousBatchingPipeline(folder, scheduler, "CPU", properties)

    def answer(request: Row) -> tuple[int, int]:
        search, config = request["search"], genai.GenerationConfig()
        config.max_new_tokens, config.stop_token_ids = search["max_tokens"], {request["end"]}
        if search["temperature"]:
            config.do_sample, config.temperature = True, search["temperature"]
            config.num_return_sequences = search["n"]
        prompts = [ov.Tensor(np.array([prompt])) for prompt in request["prompts"]]
        results = pipeline.generate(prompts, [config] * len(prompts))
        return (tokens := sum(len(ids) for one in results for ids in one.m_generation_ids)), tokens

    return answer


def vllm(folder: str) -> Answer:
    os.environ["VLLM_ENABLE_V1_MULTIPROCESSING"] = "0"
    from vllm import LLM, SamplingParams

    options = {"max_model_len": 1024, "enable_prefix_caching": True, "block_size": 32}
    engine = LLM(folder, skip_tokenizer_init=True, generation_config="vllm", **options)

    def answer(request: Row) -> tuple[int, int]:
        how = SamplingParams(**request["search"], stop_token_ids=[request["end"]], detokenize=False)
        prompts = [{"prompt_token_ids": prompt} for prompt in request["prompts"]]
        results = engine.generate(prompts, how, use_tqdm=False)
        return (tokens := sum(len(one.token_ids) for r in results for one in r.outputs)), tokens

    return answer


if __name__ == "__main__":
    engines: Row = {"branchwise": branchwise, "openvino": openvino, "vllm": vllm}
    respond = engines[sys.argv[1]](*sys.argv[2:])
    for line in sys.stdin:
        start = time.perf_counter()
        tokens, computed = respond(json.loads(line))
        found = {"seconds": time.perf_counter() - start, "tokens": tokens, "computed": computed}
        found["megabytes"] = (
            int(re.findall(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[0]) / 1024
        )
        print(json.dumps(found), flush=True)
