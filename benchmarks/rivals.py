"""Other inference engines as the policy of a search, each through its own fastest interface.

A rival is given all waiting draws at once. Draws with the same prefix are one request where its
interface allows that. It is asked for no log-probabilities, and streams nothing.
"""

import copy
import itertools
import json
import os
import subprocess
import urllib.request
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

from llamacpp import free_port, llama_server, started, write_gguf

from branchwise import Solver
from branchwise.engine.policy import Completed, Draft, Order, Policy
from branchwise.engine.scheduler import Engine
from branchwise.engine.scorers import Scorer
from branchwise.files import Row
from branchwise.tasks.format import Codec
from branchwise.workspace import layout

HOME = layout.PROGRESS / "benchmark"
PROMPT_ROOM = 512


class Ask(NamedTuple):
    prompt: tuple[int, ...]
    max_tokens: int
    temperature: float
    one_step: bool
    draws: int = 1


Complete = Callable[[Sequence[Ask]], list[list[int]]]  # `draws` continuations for each, in order


class Rival(Policy):
    def __init__(self, codec: Codec, complete: Complete) -> None:
        super().__init__(codec, 8192)
        self._complete = complete
        self._waiting: dict[Ask, list[Draft]] = defaultdict(list)

    @property
    def busy(self) -> bool:
        return bool(self._waiting)

    def submit(self, order: Order) -> None:
        for number in range(len(order.request.draws)):
            draft, one_step = Draft.of(order, [number]), order.request.until == "step"
            ask = Ask(
                (*draft.cursor.tokens,), draft.max_tokens, draft.sampling.temperature, one_step
            )
            self._waiting[ask].append(draft)

    def step(self) -> Completed:
        waiting, self._waiting, completed = self._waiting, defaultdict(list), []
        replies = self._complete([ask._replace(draws=len(own)) for ask, own in waiting.items()])
        for draft, tokens in zip(itertools.chain(*waiting.values()), replies, strict=True):
            if not any(draft.append(self.codec, token, 0.0) for token in tokens):
                draft.cut(self.codec)
            completed += draft.deliver()
        return completed

    def cancel(self, *_: Any) -> Any:
        self._waiting.clear()

    def likeliest(self, *_: Any) -> Any:
        raise NotImplementedError

    def likelihoods(self, *_: Any) -> Any:
        raise NotImplementedError


def on_rival(solver: Solver, complete: Complete, verifier: Scorer | None) -> Solver:
    models = copy.copy(solver.models)
    models.engine = Engine(Rival(solver.engine.policy.codec, complete), verifier)
    return solver._with(models=models)


def gguf_of(kind: str) -> Path:
    if not (path := HOME / f"{kind}.gguf").exists():
        if kind == "F32":
            return write_gguf(str(layout.POLICY), path)
        command = ["llama-quantize", str(gguf_of("F32")), str(path), kind]
        subprocess.run(command, check=True, capture_output=True)
    return path


def _post(url: str, body: Row) -> Any:
    with urllib.request.urlopen(url, json.dumps(body).encode()) as answer:
        return json.load(answer)


def _sampling(ask: Ask) -> Row:
    plain = {"top_k": 0, "top_p": 1, "min_p": 0, "repeat_penalty": 1}
    return plain | {"temperature": ask.temperature, "stop": ["\n"] * ask.one_step}


@contextmanager
def llama_cpp(codec: Codec, context: int, kind: str, slots: int, flags: str) -> Iterator[Complete]:
    port = free_port()

    def one(ask: Ask) -> list[list[int]]:
        body = {"prompt": ask.prompt, "n_predict": ask.max_tokens, "n_cmpl": ask.draws}
        body |= {"return_tokens": True, "samplers": ["temperature"]} | _sampling(ask)
        reply = _post(f"http://127.0.0.1:{port}/completion", body)
        return [own["tokens"] for own in (reply if isinstance(reply, list) else [reply])]

    size = context + slots * PROMPT_ROOM if "-kvu" in flags else context * slots
    options = ["--ctx-size", str(size), *flags.split()]
    with llama_server(gguf_of(kind), port, slots, *options), ThreadPoolExecutor(256) as threads:
        yield lambda asks: [*itertools.chain(*threads.map(one, asks))]


@contextmanager
def ollama(codec: Codec, context: int, kind: str, slots: int, flags: str) -> Iterator[Complete]:
    """Its build of llama.cpp has kernels for each processor, which conda-forge's server lacks."""
    host = f"127.0.0.1:{free_port()}"
    own = {"OLLAMA_HOST": host, "HOME": str(HOME.resolve()), "OLLAMA_NO_CLOUD": "1"}
    own |= {"OLLAMA_NUM_PARALLEL": str(slots), "OLLAMA_CONTEXT_LENGTH": str(context)}
    own |= {"OLLAMA_MAX_QUEUE": "9999"} | {f"OLLAMA_{flag}": "1" for flag in flags.split()}

    def one(ask: Ask) -> list[int]:
        options = _sampling(ask) | {"num_predict": ask.max_tokens, "num_thread": os.cpu_count()}
        body = {"model": kind, "prompt": codec.tokenizer.decode(ask.prompt), "options": options}
        reply = _post(f"http://{host}/api/generate", body | {"raw": True, "stream": False})
        # It gives only text, and does not say whether the step or the solution has ended.
        goes_on = ask.one_step and "answer is" not in reply["response"]
        tokens = codec.tokenizer.encode(
            reply["response"] + "\n" * goes_on, add_special_tokens=False
        )
        return [*tokens, *[codec.end] * (not goes_on)]

    with started(["ollama", "serve"], f"http://{host}", **own), ThreadPoolExecutor(256) as threads:
        (recipe := HOME / "Modelfile").write_text(f"FROM {gguf_of(kind).resolve()}")
        create = ["ollama", "create", kind, "--file", str(recipe)]
        subprocess.run(create, env=os.environ | own, check=True, capture_output=True)
        yield lambda asks: [*threads.map(one, [ask for ask in asks for _ in range(ask.draws)])]


@contextmanager
def generate_batch(
    codec: Codec, context: int, kind: str, slots: int, flags: str
) -> Iterator[Complete]:
    """`slots` is the number of tokens in a batch, and `flags` the size of a page of its cache."""
    from transformers import AutoModelForCausalLM, ContinuousBatchingConfig, GenerationConfig

    model = AutoModelForCausalLM.from_pretrained(layout.POLICY, dtype=kind)
    page = int(flags)
    batching = {"page_size": page, "num_blocks": 32_768 // page, "max_batch_tokens": slots}

    def complete(asks: Sequence[Ask]) -> list[list[int]]:
        first, prompts = asks[0], [[*ask.prompt] for ask in asks for _ in range(ask.draws)]
        ends = [codec.end, *codec.tokenizer.encode("\n") * first.one_step]
        sampling = {"do_sample": True, "temperature": first.temperature, "top_k": 0}
        generation = GenerationConfig(
            max_new_tokens=max(ask.max_tokens for ask in asks),
            eos_token_id=ends,
            **(sampling if first.temperature else {}),
        )
        outputs = model.generate_batch(
            prompts, generation, ContinuousBatchingConfig(**batching), persistent_manager=False
        )
        return [output.generated_tokens for output in outputs.values()]

    yield complete
