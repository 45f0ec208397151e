"""An engine from the names of its models."""

import gc
import itertools
from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
from transformers import AutoConfig, GenerationConfig

from branchwise.engine.backends.local import LocalPolicy
from branchwise.engine.cache import CachedRunner, why_not_cacheable
from branchwise.engine.policy import Policy
from branchwise.engine.runner import Runner
from branchwise.engine.scheduler import Engine
from branchwise.engine.scorers import (
    ClassifierScorer,
    Ensemble,
    PromptedScorer,
    PublicScorer,
    Scorer,
    TrainedScorer,
)
from branchwise.engine.settings import CLASSIFIER, PROMPTED, EngineSettings, reward_format
from branchwise.errors import InputError
from branchwise.models.cards import policy_identity, vocabulary_fingerprint
from branchwise.models.loading import (
    Loading,
    adapter_chain,
    context_length,
    explained,
    load_model,
    load_tokenizer,
    pick_device,
    stop_tokens,
    with_adapters,
)
from branchwise.progress import notice
from branchwise.tasks.format import Codec, StepFormat
from branchwise.verifiers.model import BACKBONE, Verifier
from branchwise.verifiers.public import STEP_FORMATS, Classifier

CPU_CACHE_MB = 2048
CUDA_CACHE_SHARE = 0.6  # of the memory that the weights leave free


def load_engine(
    policy: str,
    format: StepFormat,
    settings: EngineSettings,
    verifiers: Sequence[str] = (),
    outcome: str | None = None,
) -> Engine:
    if torch.cuda.is_initialized():  # what an earlier engine left would shrink this one's share
        gc.collect()
        torch.cuda.empty_cache()
    device = pick_device(settings.device)
    names = (settings.verifier_devices or settings.device).split(",")
    verifier_devices = itertools.cycle([pick_device(name.strip()) for name in names])
    judges = [name for name in dict.fromkeys([*verifiers, outcome]) if name and name != PROMPTED]
    places = dict(zip(judges, verifier_devices, strict=False)) | {policy: device}
    loadings = {
        name: Loading(settings.dtype, place, settings.trust_remote_code)
        for name, place in places.items()
    }
    if settings.device_map:
        loadings[policy] = loadings[policy]._replace(device_map=settings.device_map)

    # vLLM takes its share of memory first. All weights are loaded before any cache is sized.
    elsewhere = None if settings.backend == "torch" else _policy_elsewhere(policy, format, settings)
    trained = [name for name in judges if not reward_format(name)]
    models = _load_own(None if elsewhere else policy, trained, loadings)
    formats = {name: found for name in judges if (found := reward_format(name))}
    public = {}
    for name, (form, model) in formats.items():
        if form != CLASSIFIER:
            options = [settings.reward_separator] if form == "trl" else []
            public[name] = STEP_FORMATS[form](model, loadings[name], *options)
            models[name] = public[name].model
    budgets = {name: _budget(one.device, models, settings) for name, one in models.items()}
    runners = {name: _runner(name, one, budgets[name], settings) for name, one in models.items()}
    actor = elsewhere or LocalPolicy(
        runners[policy], _codec(policy, format, models[policy].generation_config, settings)
    )

    def scorer(name: str) -> Scorer:
        if name == PROMPTED:
            return PromptedScorer(actor)
        if name in public:
            return PublicScorer(public[name], runners[name], actor.codec)
        if name in formats:
            return ClassifierScorer(Classifier(formats[name][1], loadings[name]), actor.codec)
        verifier = Verifier.load(name, models[name])
        _check_fit(name, verifier, policy, actor.codec)
        return TrainedScorer(verifier, runners[name])

    scorers = {name: scorer(name) for name in dict.fromkeys([*verifiers, outcome]) if name}
    members = [scorers[name] for name in verifiers]
    engine = Engine(
        actor,
        Ensemble(members) if len(members) > 1 else next(iter(members), None),
        scorers[outcome] if outcome else None,
    )
    if len({scorer.score_range for scorer in engine.scorers}) > 1:
        raise InputError(f"the outcome model {outcome} and the verifier differ in score range")
    return engine


def _load_own(
    policy: str | None, verifiers: Sequence[str], loadings: dict[str, Loading]
) -> dict[str, Any]:
    """The policy and the verifiers' backbones. Adapters on one base share its weights."""
    folders: dict[str, str | Path] = {policy: policy} if policy else {}
    folders |= {name: Path(name, BACKBONE) for name in verifiers}
    chains = {name: adapter_chain(folder) for name, folder in folders.items()}
    roots = {name: (Path(chain[0]).resolve(), loadings[name]) for name, chain in chains.items()}
    users = Counter(roots.values())
    bases, models = {}, {}
    for name, (base, *adapters) in chains.items():
        if users[roots[name]] == 1:
            models[name] = load_model(folders[name], loadings[name], with_lm_head=name == policy)
            continue
        if roots[name] not in bases:
            bases[roots[name]] = load_model(base, loadings[name])
        models[name] = with_adapters(bases[roots[name]], adapters, with_lm_head=name == policy)
    return models


def _policy_elsewhere(name: str, format: StepFormat, settings: EngineSettings) -> Policy:
    """Only the model's tokenizer and configuration are loaded here."""
    base = adapter_chain(name)[0]
    with explained(base):
        config = AutoConfig.from_pretrained(base, trust_remote_code=settings.trust_remote_code)
    try:
        generation = GenerationConfig.from_pretrained(base)
    except OSError:  # the file is optional
        generation = GenerationConfig.from_model_config(config)
    codec = _codec(name, format, generation, settings)
    if settings.backend == "vllm":
        from branchwise.engine.backends.vllm import VllmPolicy

        return VllmPolicy(name, codec, context_length(config), settings)
    from branchwise.engine.backends.remote import RemotePolicy

    return RemotePolicy(name, codec, context_length(config), settings)


def _codec(policy: str, format: StepFormat, generation: Any, settings: EngineSettings) -> Codec:
    return Codec(
        format, load_tokenizer(policy, settings.trust_remote_code), stop_tokens(generation)
    )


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
    if reason := why_not_cacheable(model):
        notice(f"warning: {name} runs on the plain path, without the prefix cache: {reason}")
        return Runner(model)
    return CachedRunner(model, budget)
