"""The vLLM back end, in a child process. Its engine is stepped, so draws join running batches."""

import functools
import itertools
import os
import sys
import weakref
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import contextmanager
from types import ModuleType
from typing import Any

from branchwise.engine.backend import Site
from branchwise.engine.model_settings import Needs
from branchwise.engine.policies.vllm_states import VllmStates, engine_options
from branchwise.engine.policy import Completed, Draft, Order, Pick, Policy
from branchwise.engine.states import probed_layers
from branchwise.engine.survey import Unfit
from branchwise.engine.tops import mark_of, marked
from branchwise.engine.trie import Cursor, Meter
from branchwise.errors import InputError, ServerError, needs_extra
from branchwise.models.loading import (
    Loading,
    adapter_chain,
    adapter_config,
    load_config,
    model_folder,
    pick_device,
    pick_dtype,
    text_config,
)
from branchwise.progress import notice
from branchwise.verifiers.features import TOP_TOKENS

LORA_RANKS = (8, 16, 32, 64, 128, 256, 320, 512)  # the sizes that vLLM allocates
MAX_TOP_TOKENS = 128


@contextmanager
def _without_main_module() -> Iterator[None]:
    """A spawned child runs its parent's script again, be that a stage or the user's own."""
    main, sys.modules["__main__"] = sys.modules["__main__"], ModuleType("__main__")
    try:
        yield
    finally:
        sys.modules["__main__"] = main


class VllmPolicy(Policy):
    def __init__(self, site: Site) -> None:
        name, codec, context, settings, options, layers = site
        super().__init__(codec, context - 1)  # vLLM samples a token after any text that it reads
        os.environ.setdefault("VLLM_HOST_IP", "127.0.0.1")  # or it opens a socket to find out
        # A forked child cannot use CUDA once this process has so much as looked for a device.
        os.environ.setdefault("VLLM_WORKER_MULTIPROC_METHOD", "spawn")
        os.environ.setdefault("VLLM_LOGGING_STREAM", "ext://sys.stderr")  # our output is data
        os.environ.setdefault("VLLM_LOGGING_LEVEL", "ERROR")  # or a question prints 80 lines
        with needs_extra("vllm", "backend=vllm"):
            from vllm import LLM, SamplingParams
            from vllm.lora.request import LoRARequest
            from vllm.sampling_params import RequestOutputKind
            from vllm.v1.engine.exceptions import EngineDeadError

        base, *adapters = adapter_chain(name)
        if len(adapters) > 1:
            raise InputError(f"{name} is an adapter on an adapter, which vLLM cannot load")
        self._lora, lora_options = None, {}
        if adapters:
            rank = (adapter_config(name) or {})["r"]
            self._lora = LoRARequest("policy", 1, str(model_folder(name)))
            fitting = next((size for size in LORA_RANKS if size >= rank), rank)
            lora_options = {"enable_lora": True, "max_lora_rank": fitting}
        self._death = EngineDeadError
        self._parameters, self._deltas = SamplingParams, RequestOutputKind.DELTA
        start = functools.partial(
            LLM,
            str(base),
            dtype=settings.dtype or "float32",
            skip_tokenizer_init=True,
            trust_remote_code=settings.trust_remote_code,
            tensor_parallel_size=options.tensor_parallel,
            gpu_memory_utilization=options.memory_share,
            max_model_len=context,
            max_logprobs=MAX_TOP_TOKENS,
            enable_prefix_caching=settings.cache,
            generation_config="vllm",  # not the model's own default penalties
            use_tqdm_on_load=False,
            # On a CPU it crashes when it reads part of the prompt of a draw that has a seed.
            enable_chunked_prefill=False if pick_device("auto").type == "cpu" else None,
            **lora_options,
        )
        self._names = map(str, itertools.count())
        self._drafts: dict[str, Draft] = {}
        self._marks: weakref.WeakKeyDictionary[Draft, int] = weakref.WeakKeyDictionary()
        self._completed: Completed = []
        self._engine: Any = None
        with _without_main_module():
            try:
                if layers:
                    self._start_with_states(start, site)
            except Unfit as reason:
                notice(f"a probe cannot use vLLM's states, so the policy loads twice: {reason}")
            self._engine = self._engine or start().llm_engine

    def _start_with_states(self, start: Callable[..., Any], site: Site) -> None:
        settings, device = site.settings, pick_device(site.settings.device)
        config = load_config(adapter_chain(site.name)[0], settings.trust_remote_code)
        depth = text_config(config).num_hidden_layers
        layers = sorted({*probed_layers(site.layers, depth), *probed_layers("auto", depth), depth})
        try:
            self._engine = start(**engine_options(layers)).llm_engine
        except (RuntimeError, ValueError) as error:  # not every model declares where they are
            raise Unfit(f"it does not start with them ({error!s:.100})") from error
        loading = Loading(pick_dtype(settings.dtype, device), device, settings.trust_remote_code)
        # A strong reference would keep vLLM's process, which ends when this is collected.
        weak = weakref.proxy(self)
        self.states = VllmStates(site.name, loading, layers, lambda *given: weak._read(*given))
        self.states.context = self.context

    @property
    def busy(self) -> bool:
        return bool(self._drafts or self._completed)

    def lacks(self, needs: Needs) -> str | None:
        too_many = needs.top_tokens > MAX_TOP_TOKENS
        return f"more than {MAX_TOP_TOKENS} top tokens" if too_many else None

    def close(self) -> None:
        self._engine.engine_core.shutdown()

    def submit(self, order: Order) -> None:
        for number in range(len(order.request.draws)):
            draft = Draft.of(order, [number])
            name = self._add(
                draft.cursor.tokens,
                temperature=draft.sampling.temperature,
                top_k=draft.sampling.top_k or 0,
                top_p=draft.sampling.top_p,
                seed=draft.seed,
                max_tokens=draft.max_tokens,
                logprobs=TOP_TOKENS if self.tops else 0,
                output_kind=self._deltas,
            )
            self._drafts[name] = draft
            if self.tops:
                self._marks[draft] = mark_of(draft.cursor.tokens)

    def step(self) -> Completed:
        if not self._completed:
            self._advance()
        completed, self._completed = self._completed, []
        return completed

    def cancel(self, owners: Collection[Any]) -> None:
        names = [name for name, draft in self._drafts.items() if draft.order.owner in owners]
        self._engine.abort_request(names)
        for name in names:
            del self._drafts[name]
        self._completed = [reply for reply in self._completed if reply[0] not in owners]

    def likeliest(self, cursors: Sequence[Cursor], count: int) -> list[list[Pick]]:
        outputs = self._read(cursors, [{"logprobs": count}] * len(cursors))
        tops = [output.outputs[0].logprobs[0] for output in outputs]
        picks = [[(token, entry.logprob) for token, entry in top.items()] for top in tops]
        return [sorted(own, key=lambda pick: -pick[1])[:count] for own in picks]

    def _tops_at(self, tokens: list[int], positions: list[int], meter: Meter) -> list[list[float]]:
        (output,) = self._read([Cursor(tokens, meter)], [{"prompt_logprobs": TOP_TOKENS}])
        return [[one.logprob for one in output.prompt_logprobs[at].values()] for at in positions]

    def likelihoods(
        self, wanted: Sequence[tuple[Sequence[int], Sequence[int], Meter]]
    ) -> list[list[float]]:
        cursors = [Cursor([*prefix, *rest], meter) for prefix, rest, meter in wanted]
        outputs = self._read(cursors, [{"prompt_logprobs": 0}] * len(cursors))
        return [
            [
                output.prompt_logprobs[at][token].logprob
                for at, token in enumerate(rest, len(prefix))
            ]
            for (prefix, rest, _), output in zip(wanted, outputs, strict=True)
        ]

    def _add(self, tokens: list[int], **parameters: Any) -> str:
        name = next(self._names)
        # The codec says where a draw ends, so vLLM neither decodes text nor looks for a stop.
        sampling = self._parameters(detokenize=False, ignore_eos=True, **parameters)
        prompt = {"prompt_token_ids": list(tokens)}
        self._engine.add_request(name, prompt, sampling, lora_request=self._lora)
        return name

    def _read(self, cursors: Sequence[Cursor], asks: Sequence[dict[str, Any]]) -> list[Any]:
        """One forward pass over each sequence, while the draws in flight go on."""
        names = [
            self._add(cursor.tokens, max_tokens=1, temperature=0, **ask)
            for cursor, ask in zip(cursors, asks, strict=True)
        ]
        outputs: dict[str, Any] = {}
        while not outputs.keys() >= {*names}:
            outputs |= {out.request_id: out for out in self._advance() if out.finished}
        for name, cursor in zip(names, cursors, strict=True):
            cursor.meter.tokens += len(cursor.tokens) - (outputs[name].num_cached_tokens or 0)
        return [outputs[name] for name in names]

    def _advance(self) -> list[Any]:
        """One step of vLLM's engine. Returns the outputs that belong to no draw."""
        others, done = [], []
        try:
            outputs = self._engine.step()
        except self._death:
            raise ServerError("vLLM has ended, as it says above; run again to resume") from None
        for output in outputs:
            if (draft := self._drafts.get(output.request_id)) is None:
                others.append(output)
                continue
            new = output.outputs[0]
            if new.token_ids and not draft.drawn:
                cached = output.num_cached_tokens or 0
                draft.order.meter.tokens += len(draft.cursor.tokens) - cached - 1
            for token, top in zip(new.token_ids, new.logprobs or [], strict=True):
                draft.order.meter.tokens += 1
                if self.tops:
                    mark = self._marks[draft] = marked(self._marks[draft], token)
                    self.tops.keep(mark, 1, [[entry.logprob for entry in top.values()]])
                if draft.append(self.codec, token, top[token].logprob):
                    done.append(output.request_id)
                    self._completed += self._drafts.pop(output.request_id).deliver()
                    break
            else:
                if output.finished:
                    raise RuntimeError(f"vLLM ended a draw early: {new.finish_reason}")
        if done:
            self._engine.abort_request(done)
        return others
