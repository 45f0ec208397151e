"""An engine from the names of its models."""

import itertools
from collections.abc import Sequence
from typing import Any

import torch

from branchwise.engine.cache import CachedRunner, why_not_cacheable
from branchwise.engine.embedder import Embedder
from branchwise.engine.policy import Policy
from branchwise.engine.runner import Runner
from branchwise.engine.scheduler import Engine
from branchwise.engine.scorers import Ensemble, PromptedScorer, Scorer, TrainedScorer
from branchwise.engine.settings import PROMPTED, EngineSettings
from branchwise.errors import InputError
from branchwise.models.cards import policy_identity, vocabulary_fingerprint
from branchwise.models.loading import load_model, load_tokenizer, pick_device, stop_tokens
from branchwise.progress import notice
from branchwise.tasks.format import Codec, StepFormat
from branchwise.verifiers.model import Verifier

CPU_CACHE_MB = 2048
CUDA_CACHE_SHARE = 0.6  # of the memory that the weights leave free


def load_engine(
    policy: str,
    format: StepFormat,
    settings: EngineSettings,
    verifiers: Sequence[str] = (),
    outcome: str | None = None,
    embedder: str | None = None,
) -> Engine:
    device = pick_device(settings.device)
    names = (settings.verifier_devices or settings.device).split(",")
    verifier_devices = itertools.cycle([pick_device(name.strip()) for name in names])

    model = load_model(policy, settings.dtype).to(device)
    codec = Codec(format, load_tokenizer(policy), stop_tokens(model))
    trained = {
        name: Verifier.load(name, settings.dtype).to(next(verifier_devices))
        for name in dict.fromkeys([*verifiers, outcome])
        if name and name != PROMPTED
    }
    for name, verifier in trained.items():
        _check_fit(name, verifier, policy, codec)

    # All weights are loaded before any cache is sized.
    models = {policy: model} | {name: verifier.backbone for name, verifier in trained.items()}
    budgets = {name: _budget(one.device, models, settings) for name, one in models.items()}
    runners = {name: _runner(name, one, budgets[name], settings) for name, one in models.items()}
    scorers: dict[str, Scorer] = {
        name: TrainedScorer(verifier, runners[name]) for name, verifier in trained.items()
    }
    if PROMPTED in [*verifiers, outcome]:
        scorers[PROMPTED] = PromptedScorer(runners[policy], codec)
    members = [scorers[name] for name in verifiers]
    engine = Engine(
        Policy(runners[policy], codec),
        Ensemble(members) if len(members) > 1 else next(iter(members), None),
        scorers[outcome] if outcome else None,
        Embedder(embedder, device) if embedder else None,
    )
    if len({scorer.score_range for scorer in engine.scorers}) > 1:
        raise InputError(f"the outcome model {outcome} and the verifier differ in score range")
    return engine


def _check_fit(name: str, verifier: Verifier, policy: str, codec: Codec) -> None:
    card = verifier.card
    if card.vocabulary != vocabulary_fingerprint(codec.tokenizer):
        raise InputError(f"the verifier {name} was trained with another tokenizer than {policy}'s")
    if card.task["separator"] != codec.format.separator:
        raise InputError(
            f"the verifier {name} was trained on steps that end in {card.task['separator']!r}, "
            f"and this search ends them in {codec.format.separator!r}"
        )
    used = codec.format.model_dump(mode="json")
    if changed := [key for key in used if card.task[key] != used[key]]:
        notice(f"warning: the verifier {name} was trained with another {', '.join(changed)}")
    if card.policy != policy_identity(policy):
        notice(f"warning: the verifier {name} learned from another policy ({card.policy})")


def _budget(device: torch.device, models: dict[str, Any], settings: EngineSettings) -> int:
    if settings.cache_mb is None and device.type == "cuda":
        neighbours = sum(model.device == device for model in models.values())
        return int(CUDA_CACHE_SHARE * torch.cuda.mem_get_info(device)[0] / neighbours)
    return int((settings.cache_mb or CPU_CACHE_MB) * 2**20 / len(models))


def _runner(name: str, model: Any, budget: int, settings: EngineSettings) -> Runner:
    if not settings.cache:
        return Runner(model)
    if reason := why_not_cacheable(model.config):
        notice(f"warning: {name} runs on the plain path, without the prefix cache: {reason}")
        return Runner(model)
    return CachedRunner(model, budget)
