"""its-hub and llm-reasoners, each given the best that its interface allows.

The policy is a llama.cpp server with prompt caching, or batched `generate` for a model that it
cannot load. The verifier scores all new siblings in one batch, and no path twice; as in the peers'
own verifiers, it reads each path from its start. Neither is made to tokenize or to decode.
"""

import json
import random
import urllib.request
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple

import torch
from plain import PlainEngine

from branchwise import Node
from branchwise.search.node import Step
from branchwise.search.requests import Draw, Sampling
from branchwise.tasks.format import Ending


class Path(NamedTuple):
    tokens: tuple[int, ...]  # with the prompt
    finished: bool = False


class Models:
    def __init__(self, plain: PlainEngine, url: str | None) -> None:
        self.plain, self.url, self.settings = plain, url, plain.solver.settings
        self.sampled = self.forwarded = 0  # the latter, by the server

    @torch.inference_mode()
    def extend(self, paths: Sequence[Path]) -> list[Path]:
        """Each path with one more sampled step."""
        if self.url:
            with ThreadPoolExecutor(len(paths)) as threads:
                steps = [*threads.map(self._step_from_server, paths)]
        else:
            sampling, most = Sampling(self.settings.temperature), self.settings.step_tokens
            draws = [Draw(_node(path), key, most, sampling) for key, path in enumerate(paths)]
            steps = [step.tokens for (step,) in self.plain.sample(draws)]
        return [*map(self._after, paths, steps)]

    def top_tokens(self, path: Path) -> list[Path]:
        reply = self._ask(path, n_predict=1, temperature=0, n_probs=self.settings.width)
        likeliest = reply["completion_probabilities"][0]["top_logprobs"]
        return [self._after(path, (one["id"],)) for one in likeliest]

    @torch.inference_mode()
    def score(self, paths: Sequence[Path]) -> list[float]:
        return [value.mean for value in self.plain.score([*map(_node, paths)])]

    def _after(self, path: Path, step: tuple[int, ...]) -> Path:
        self.sampled += len(step)
        return Path(path.tokens + step, self.plain.codec.ending(step, 0) is Ending.SOLUTION)

    def _step_from_server(self, path: Path) -> tuple[int, ...]:
        options = {"temperature": self.settings.temperature, "top_k": 0, "top_p": 1, "min_p": 0}
        most, seed = self.settings.step_tokens, random.getrandbits(30)
        return (*self._ask(path, n_predict=most, stop=["\n"], seed=seed, **options)["tokens"],)

    def _ask(self, path: Path, **options: Any) -> Any:
        body = {"prompt": path.tokens, "cache_prompt": True, "return_tokens": True} | options
        with urllib.request.urlopen(f"{self.url}/completion", json.dumps(body).encode()) as answer:
            reply = json.load(answer)
        self.forwarded += reply["timings"]["prompt_n"] + reply["timings"]["predicted_n"] - 1
        return reply


def _node(path: Path) -> Node:
    return Node(Step(path.tokens, ""), key=0)


def its_hub(models: Models, prompt: Path) -> Path:
    from its_hub.core.algorithms.beam_search import BeamSearch
    from its_hub.core.lms.step_generation import StepGeneration

    settings, end = models.settings, "."

    def read(text: str) -> Path:  # it passes text around, so a path is written as its token ids
        return Path((*prompt.tokens, *map(int, text.strip(end).split())))

    class Policy:
        async def agenerate(self, chats: list[list[Any]], **_: Any) -> list[dict[str, str]]:
            paths = [read(chat[1].content if chat[1:] else "") for chat in chats]
            return [
                {
                    "content": " ".join(map(str, new.tokens[len(old.tokens) :]))
                    + " "
                    + end * new.finished
                }
                for old, new in zip(paths, models.extend(paths), strict=True)
            ]

    class Verifier:
        async def ascore(self, _: str, texts: list[str]) -> list[float]:
            return models.score([*map(read, texts)])

    steps = StepGeneration((settings.depth or 1) - 1, " ", end, include_stop_str_in_output=True)
    search = BeamSearch(steps, Verifier(), settings.beam)
    return read(search.infer(Policy(), "question", settings.beam * settings.width)["content"])


def llm_reasoners(models: Models, prompt: Path) -> Path:
    from reasoners import Reasoner, SearchConfig, WorldModel
    from reasoners.algorithm import MCTS, BeamSearch

    settings = models.settings
    depth = settings.max_tokens if settings.node == "token" else settings.depth or 1

    class World(WorldModel):
        def init_state(self) -> tuple[Path, int]:
            return prompt, 0

        def step(self, state: tuple[Path, int], action: tuple[Path, float]) -> Any:
            return (action[0], state[1] + 1), {}

        def is_terminal(self, state: tuple[Path, int]) -> bool:
            return state[0].finished or state[1] == depth

    class Config(SearchConfig):
        def get_actions(self, state: tuple[Path, int]) -> list[tuple[Path, float]]:
            if settings.node == "token":
                children = models.top_tokens(state[0])
            else:
                children = models.extend([state[0]] * settings.width)
            return [*zip(children, models.score(children), strict=True)]

        def reward(self, _: Any, action: tuple[Path, float], **__: Any) -> tuple[float, Any]:
            return action[1], {}

        fast_reward = reward

    if settings.method == "beam":
        search = BeamSearch(settings.beam, depth)
    else:
        search = MCTS(depth_limit=depth, n_iters=settings.rounds, cum_reward=lambda r: r[-1])
    best = Reasoner(World(), Config(), search)("question").terminal_state
    return best[0] if best else prompt
