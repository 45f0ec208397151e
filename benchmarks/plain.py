"""The baseline: the same search, answered by batched `generate` and a verifier that re-reads.

It is given what plain transformers offers: batches across problems, grouped by length, a key and
value cache within each call, rows that stop at their separator, and no path scored twice.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch

from branchwise import Problem, Solver, Tree
from branchwise.search.node import Node, Step, Value
from branchwise.search.requests import Draw, Sample, Score
from branchwise.tasks.format import Ending
from branchwise.verifiers.model import Verifier

GENERATED_BATCH_TOKENS = 16_384
SCORED_BATCH_TOKENS = 2_048


class PlainEngine:
    def __init__(self, solver: Solver) -> None:
        """With `cache=False`, the solver's models are stock ones."""
        self.solver, self.codec = solver, solver.engine.policy.codec
        self.policy, backbone = (runner.model for runner in solver.engine.runners)
        self.verifier = Verifier.load(solver.settings.verifier[0], backbone)
        self.forwarded = 0  # positions, with padding
        for model in (self.policy, backbone):
            model.get_input_embeddings().register_forward_pre_hook(self._count)

    def _count(self, _: Any, inputs: tuple[torch.Tensor]) -> None:
        self.forwarded += inputs[0].numel()

    @torch.inference_mode()
    def run(self, problems: Sequence[Problem]) -> list[tuple[Tree, list[Node]]]:
        """All problems advance in step, so that their requests share batches."""
        trees = [self.solver.tree(problem.question) for problem in problems]
        searches = {tree: self.solver.search(tree) for tree in trees}
        replies: dict[Tree, Any] = dict.fromkeys(trees)
        solutions = {}
        while replies:
            draws, nodes = {}, {}
            for tree, reply in replies.items():
                try:
                    request = searches[tree].send(reply)
                except StopIteration as stop:
                    solutions[tree] = stop.value
                    continue
                if isinstance(request, Score):
                    nodes[tree] = request.nodes
                elif isinstance(request, Sample) and request.until == "step":
                    draws[tree] = request.draws
                else:
                    raise ValueError("the baseline serves step-level search, without embeddings")
            replies = _together(draws, self.sample) | _together(nodes, self.score)
        return [(tree, solutions[tree]) for tree in trees]

    def sample(self, draws: list[Draw]) -> list[list[Step]]:
        steps: dict[Draw, Step] = {}
        for batch in _batches(draws, lambda d: len(d.parent.tokens()), GENERATED_BATCH_TOKENS):
            steps.update(zip(batch, self._generate(batch), strict=True))
        return [[steps[draw]] for draw in draws]

    def _generate(self, draws: list[Draw]) -> list[Step]:
        prefixes = [draw.parent.tokens() for draw in draws]
        width, sampling = max(map(len, prefixes)), draws[0].sampling
        steps: dict[int, Step] = {}

        def ended(ids: torch.Tensor, *_: Any, **__: Any) -> torch.Tensor:
            for row, tokens in enumerate(ids[:, width:].tolist()):
                if row in steps:
                    continue
                ending = self.codec.ending(tokens, 0)
                if ending is not Ending.OPEN or len(tokens) == draws[row].max_tokens:
                    closed, finished = ending is not Ending.OPEN, ending is Ending.SOLUTION
                    steps[row] = Step((*tokens,), self.codec.text((*tokens,)), 0, closed, finished)
            return torch.tensor([row in steps for row in range(len(ids))], device=ids.device)

        ids = torch.tensor([[-1] * (width - len(p)) + p for p in prefixes]).to(self.policy.device)
        self.policy.generate(
            ids.clamp(min=0),
            attention_mask=(ids >= 0).long(),
            do_sample=True,
            temperature=sampling.temperature,
            top_k=sampling.top_k or 0,
            top_p=sampling.top_p,
            max_new_tokens=max(draw.max_tokens for draw in draws),
            stopping_criteria=[ended],
            pad_token_id=self.codec.end,
        )
        return [steps[row] for row in range(len(draws))]

    def score(self, nodes: list[Node]) -> list[Value]:
        paths = [(*node.tokens(),) for node in nodes]
        scores: dict[tuple[int, ...], float] = {}
        for batch in _batches([*{*paths}], len, SCORED_BATCH_TOKENS):
            ids = torch.tensor([path + (0,) * (len(batch[-1]) - len(path)) for path in batch])
            values, _ = self.verifier(ids.to(self.verifier.backbone.device))
            last = values[range(len(batch)), [len(path) - 1 for path in batch]]
            scores.update(zip(batch, last.tolist(), strict=True))
        return [Value(scores[path]) for path in paths]


def _together(
    asked: dict[Tree, Sequence[Any]], answer: Callable[[list[Any]], list[Any]]
) -> dict[Tree, Any]:
    answers = iter(answer([item for items in asked.values() for item in items]))
    return {tree: [next(answers) for _ in items] for tree, items in asked.items()}


def _batches(items: list[Any], length: Callable[[Any], int], tokens: int) -> list[list[Any]]:
    """Shortest first, each of at most `tokens` with its padding."""
    batches: list[list[Any]] = []
    for item in sorted(items, key=length):
        if not batches or (len(batches[-1]) + 1) * length(item) > tokens:
            batches.append([])
        batches[-1].append(item)
    return batches
