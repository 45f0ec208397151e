"""An engine from the names of its models."""

import gc
import itertools
import sys
from collections import Counter
from collections.abc import Sequence, Set
from pathlib import Path
from typing import Any

import torch
from transformers import GenerationConfig

from branchwise.engine.backend import Backend, Site
from branchwise.engine.blocks import FAMILIES
from branchwise.engine.cache import CachedRunner
from branchwise.engine.confidence import LocalConfidenceScorer, ServedConfidenceScorer
from branchwise.engine.cpu.tuning import suits_int8
from branchwise.engine.model_settings import (
    CLASSIFIER,
    CONFIDENCE_SCORES,
    FUNCTION,
    FUNCTIONS,
    PROMPTED,
    needs_no_model,
    reward_format,
)
from branchwise.engine.policies.local import LocalPolicy
from branchwise.engine.policies.pieces import PieceTokenizer
from branchwise.engine.policies.text import TextPolicy
from branchwise.engine.policy import Policy
from branchwise.engine.runner import Runner
from branchwise.engine.scheduler import Engine
from branchwise.engine.scorers import (
    ClassifierScorer,
    Ensemble,
    FunctionScorer,
    ProbeScorer,
    PromptedScorer,
    PublicScorer,
    Scorer,
    TrainedScorer,
)
from branchwise.engine.settings import EngineSettings
from branchwise.engine.stock_cache import StockCacheRunner
from branchwise.engine.survey import Unfit, position_switch
from branchwise.errors import InputError
from branchwise.models.adapters import is_plain_lora, merge_when_read
from branchwise.models.cards import VerifierCard, policy_identity, vocabulary_fingerprint
from branchwise.models.identity import weights_signature
from branchwise.models.loading import (
    Loading,
    adapter_chain,
    context_length,
    load_config,
    load_model,
    load_tokenizer,
    pick_device,
    pick_dtype,
    stop_tokens,
    text_config,
    with_adapters,
)
from branchwise.models.size import check_fit_on_cpu
from branchwise.plugins import resolve
from branchwise.progress import notice, notice_once
from branchwise.runtime.shards import processes_on_a_device
from branchwise.tasks.format import Codec, StepFormat
from branchwise.verifiers.features import TOP_TOKENS
from branchwise.verifiers.model import BACKBONE, Verifier
from branchwise.verifiers.probe import Probe
from branchwise.verifiers.public import STEP_FORMATS, Classifier

CPU_CACHE_MB = 2048
FREE_ROWS = 16
LEAST_GUESSING_WIDTH = 512  # a narrower model waits for arithmetic, and not for its weights
CUDA_CACHE_SHARE = 0.6  # of the memory that the weights leave free


def load_engine(
    policy: str,
    format: StepFormat,
    settings: EngineSettings,
    verifiers: Sequence[str] = (),
    outcome: str | None = None,
) -> Engine:
    # What an earlier engine left would shrink this one's share. vLLM's ends when it is collected.
    if torch.cuda.is_initialized() or (
        settings.host.loads_weights and not settings.host.has_states
    ):
        free_memory()
    served, policy = policy, _local_model(policy, settings, [*verifiers, outcome]) or ""
    judges = [
        name for name in dict.fromkeys([*verifiers, outcome]) if name and not needs_no_model(name)
    ]
    device, loadings = pick_device(settings.device), _loadings(policy, judges, settings)

    cards = {name: VerifierCard.load(name) for name in judges if not reward_format(name)}
    trained = [name for name, card in cards.items() if not card.probe]
    layers = [layer for card in cards.values() if card.probe for layer in card.probe.layers]

    # vLLM takes its share of memory first. All weights are loaded before any cache is sized.
    elsewhere = None
    if not settings.host.has_states:
        elsewhere = _policy_elsewhere(served, policy, format, settings, layers)
    # Most back ends keep their hidden states to themselves, so a probe needs the policy here too.
    policy_here = not elsewhere or (len(trained) < len(cards) and not elsewhere.states)
    sure = CONFIDENCE_SCORES.keys() & {*verifiers, outcome}
    if sure and elsewhere and not (policy_here or elsewhere.states):
        policy_here = not _serves(sure, elsewhere, bool(policy), settings)
    in_int8 = {name for name in loadings if settings.dtype == "int8"}
    if policy_here and _runs_in_int8(policy, trained, device, settings):
        in_int8.add(policy)
        loadings[policy] = loadings[policy]._replace(dtype=_before_int8(policy, trained, settings))
    models = _load_own(policy if policy_here else None, trained, loadings)
    formats = {name: found for name in judges if (found := reward_format(name))}
    public = {}
    for name, (form, model) in formats.items():
        if form != CLASSIFIER:
            options = [settings.reward_separator] if form == "trl" else []
            public[name] = STEP_FORMATS[form](model, loadings[name], *options)
            models[name] = public[name].model
    budgets = {name: _budget(one.device, models, settings) for name, one in models.items()}
    runners = {
        name: _runner(name, model, budgets[name], name in in_int8, settings)
        for name, model in models.items()
    }
    if elsewhere and elsewhere.states:
        runners[policy] = elsewhere.states
    actor = elsewhere or LocalPolicy(
        runners[policy],
        _codec(policy, format, models[policy].generation_config, settings),
        _free_rows(runners[policy], settings),
    )
    if actor.codec.is_told_not_to_think:
        notice_once(f"{policy} can think, and is told not to; set thinking=true to let it")

    def scorer(name: str) -> Scorer:
        if name == PROMPTED:
            return PromptedScorer(actor)
        if name in CONFIDENCE_SCORES:
            measure = CONFIDENCE_SCORES[name], settings.confidence_window
            if policy in runners:
                return LocalConfidenceScorer(*measure, runners[policy])
            return ServedConfidenceScorer(*measure, actor)
        if needs_no_model(name):
            function = resolve("verifier", name.removeprefix(FUNCTION), FUNCTIONS)
            return FunctionScorer(function, name, actor.codec)
        if name in public:
            return PublicScorer(public[name], runners[name], actor.codec)
        if name in formats:
            return ClassifierScorer(Classifier(formats[name][1], loadings[name]), actor.codec)
        _check_fit(name, cards[name], policy, actor.codec)
        if cards[name].probe:
            return ProbeScorer(Probe.load(name), runners[policy])
        return TrainedScorer(Verifier.load(name, models[name]), runners[name])

    scorers = {name: scorer(name) for name in dict.fromkeys([*verifiers, outcome]) if name}
    return _assembled(actor, scorers, verifiers, outcome)


def _serves(scores: Set[str], actor: Policy, has_copy: bool, settings: EngineSettings) -> bool:
    """Whether the back end's likeliest tokens give these scores, and else a local copy has to."""
    # A chat route's are the last resort, as it gives none for text from elsewhere.
    may = scores <= {*settings.host.served_scores} and (actor.reads_any_tops or not has_copy)
    if not ((serves := may and actor.keep_tops()) or has_copy):
        raise InputError(
            f"verifier={min(scores)} needs the {TOP_TOKENS} likeliest tokens, which this server "
            "does not give; name a local copy of the model as the policy, and set served_as"
        )
    return serves


def precision(policy: str, verifiers: Sequence[str], settings: EngineSettings) -> str:
    """What `dtype` and `device` come to on this machine. `verifiers` are the trained ones."""
    device = pick_device(settings.device)
    backbones = [name for name in verifiers if not VerifierCard.load(name).probe]
    is_int8 = settings.host.has_states and _runs_in_int8(policy, backbones, device, settings)
    return f"{'int8' if is_int8 else pick_dtype(settings.dtype, device)} on {device.type}"


def _loadings(policy: str, judges: Sequence[str], settings: EngineSettings) -> dict[str, Loading]:
    """By model, its device and its precision."""
    names = (settings.verifier_devices or settings.device).split(",")
    devices = itertools.cycle([pick_device(name.strip()) for name in names])
    places = dict(zip(judges, devices, strict=False)) | {policy: pick_device(settings.device)}
    loadings = {
        name: Loading(pick_dtype(settings.dtype, place), place, settings.trust_remote_code)
        for name, place in places.items()
    }
    if settings.device_map:
        loadings[policy] = loadings[policy]._replace(device_map=settings.device_map)
    return loadings


def _assembled(
    actor: Policy, scorers: dict[str, Scorer], verifiers: Sequence[str], outcome: str | None
) -> Engine:
    members = [scorers[name] for name in verifiers]
    engine = Engine(
        actor,
        Ensemble(members) if len(members) > 1 else next(iter(members), None),
        scorers[outcome] if outcome else None,
    )
    if len({scorer.score_range for scorer in engine.scorers}) > 1:
        raise InputError(f"the outcome model {outcome} and the verifier differ in score range")
    engine.readers = [
        one.reader
        for one in scorers.values()
        if isinstance(one, ProbeScorer | LocalConfidenceScorer)
    ]
    return engine


def free_memory() -> None:
    gc.collect()
    torch.cuda.empty_cache()


def _local_model(
    policy: str, settings: EngineSettings, verifiers: Sequence[str | None]
) -> str | None:
    """The model in whose tokens paths are held. Mere text needs none, unless a verifier does."""
    if settings.is_model(policy):
        return policy
    trained = [n for n in verifiers if n and not needs_no_model(n) and not reward_format(n)]
    sure = CONFIDENCE_SCORES.keys() & {*verifiers}
    if (trained or sure) and getattr(settings, "served_as", None):
        return policy
    if not trained:
        return policy if sure - {*settings.host.served_scores} else None
    if "/" not in (learned_from := VerifierCard.load(trained[0]).policy):
        raise InputError(
            f"the verifier {trained[0]} reads the tokens of the model that it learned from: name "
            f"that model's folder as the policy, and set served_as={policy}"
        )
    return learned_from


def _runs_in_int8(
    policy: str, verifiers: Sequence[str], device: torch.device, settings: EngineSettings
) -> bool:
    may = settings.cache and not settings.device_map and device.type == "cpu"
    if settings.dtype not in (None, "auto") or not may:
        return settings.dtype == "int8"
    base = adapter_chain(policy)[0]
    others = (adapter_chain(Path(name, BACKBONE))[0] for name in verifiers)
    is_shared = any(Path(other).resolve() == Path(base).resolve() for other in others)
    return not is_shared and suits_int8(load_config(base, settings.trust_remote_code))


def _before_int8(policy: str, verifiers: Sequence[str], settings: EngineSettings) -> str:
    """The precision to load in. Fused blocks are rounded one by one, from how they are stored."""
    base, *adapters = adapter_chain(policy)
    is_fused = load_config(base, settings.trust_remote_code).model_type in FAMILIES
    is_lean = is_fused and settings.cache and not verifiers and all(map(is_plain_lora, adapters))
    return "auto" if is_lean else "float32"


def _load_own(
    policy: str | None, verifiers: Sequence[str], loadings: dict[str, Loading]
) -> dict[str, Any]:
    """The policy and the verifiers' backbones. Adapters on one base share its weights."""
    folders: dict[str, str | Path] = {policy: policy} if policy else {}
    folders |= {name: Path(name, BACKBONE) for name in verifiers}
    chains = {name: adapter_chain(folder) for name, folder in folders.items()}
    roots = {name: (Path(chain[0]).resolve(), loadings[name]) for name, chain in chains.items()}
    users = Counter(roots.values())
    # Weights that are loaded as they are stored become int8, block by block.
    held = {
        root: (chains[name][0], "int8" if root[1].dtype == "auto" else root[1].dtype)
        for name, root in roots.items()
        if root[1].device_map == torch.device("cpu")
    }
    check_fit_on_cpu(held.values(), any(one.trust_remote_code for one in loadings.values()))
    bases, models = {}, {}
    for name, (base, *adapters) in chains.items():
        if loadings[name].dtype == "auto":
            models[name] = load_model(base, loadings[name])
            for adapter in adapters:
                merge_when_read(models[name], adapter)
            continue
        if users[roots[name]] == 1:
            models[name] = load_model(folders[name], loadings[name], with_lm_head=name == policy)
            continue
        if roots[name] not in bases:
            bases[roots[name]] = load_model(base, loadings[name])
        models[name] = with_adapters(bases[roots[name]], adapters, with_lm_head=name == policy)
    return models


def _policy_elsewhere(
    served: str, name: str, format: StepFormat, settings: EngineSettings, layers: Sequence[int]
) -> Policy:
    """Of the local model `name`, if there is one, only the tokenizer and configuration load."""
    codec, context = Codec(format, PieceTokenizer()), sys.maxsize
    if name:
        codec, context = _codec_and_context(name, format, settings)
    context = min(context, settings.max_model_len or sys.maxsize)
    host = settings.host
    own_name = name if host.takes_tokens else served
    site = Site(own_name, codec, context, settings, settings.host_options, (*layers,))
    loaded: Backend | Policy = host.load(site)
    return TextPolicy(loaded, codec, context, settings) if isinstance(loaded, Backend) else loaded


def _codec_and_context(
    name: str, format: StepFormat, settings: EngineSettings
) -> tuple[Codec, int]:
    base = adapter_chain(name)[0]
    config = load_config(base, settings.trust_remote_code)
    try:
        generation = GenerationConfig.from_pretrained(base)
    except OSError:  # the file is optional
        generation = GenerationConfig.from_model_config(config)
    return _codec(name, format, generation, settings), context_length(config)


def _codec(policy: str, format: StepFormat, generation: Any, settings: EngineSettings) -> Codec:
    return Codec(
        format, load_tokenizer(policy, settings.trust_remote_code), stop_tokens(generation)
    )


def _check_fit(name: str, card: VerifierCard, policy: str, codec: Codec) -> None:
    same_policy = card.policy.partition("@")[0] == policy_identity(policy).partition("@")[0]
    if card.probe:
        signature = weights_signature(policy)
        if signature and card.probe.weights:
            same_policy = signature == card.probe.weights
        if not same_policy:
            raise InputError(
                f"the probe {name} reads the hidden states of {card.policy} as it was then, and "
                f"{policy} has other weights; use that policy, or train a probe for this one"
            )
    if card.vocabulary != vocabulary_fingerprint(codec.tokenizer):
        raise InputError(f"the verifier {name} was trained with another tokenizer than {policy}'s")
    if card.task["separator"] != codec.format.separator:
        raise InputError(
            f"the verifier {name} was trained on steps that end in {card.task['separator']!r}, "
            f"and this search ends them in {codec.format.separator!r}"
        )
    trained = StepFormat.of(card.task)
    used = codec.format.model_dump(exclude={"final"} if trained.final is None else None)
    if changed := [
        key for key, own in trained.model_dump(include={*used}).items() if own != used[key]
    ]:
        notice(f"warning: the verifier {name} was trained with another {', '.join(changed)}")
    if not same_policy:
        notice(f"warning: the verifier {name} learned from another policy ({card.policy})")


def _free_rows(runner: Runner, settings: EngineSettings) -> int:
    if not isinstance(runner, CachedRunner):
        return 0
    if settings.free_rows is not None:
        return settings.free_rows
    is_large = text_config(runner.model).hidden_size >= LEAST_GUESSING_WIDTH
    return FREE_ROWS if is_large and runner.device.type == "cpu" else 0


def _budget(device: torch.device, models: dict[str, Any], settings: EngineSettings) -> int:
    if settings.cache_mb is None and device.type == "cuda":
        neighbours = sum(model.device == device for model in models.values())
        neighbours *= processes_on_a_device()
        return int(CUDA_CACHE_SHARE * torch.cuda.mem_get_info(device)[0] / neighbours)
    return int((settings.cache_mb or CPU_CACHE_MB) * 2**20 / len(models))


def _runner(name: str, model: Any, budget: int, int8: bool, settings: EngineSettings) -> Runner:
    runner = _with_cache(name, model, budget, int8, settings) if settings.cache else Runner(model)
    runner.context = min(runner.context, settings.max_model_len or sys.maxsize)
    return runner


def _with_cache(name: str, model: Any, budget: int, int8: bool, settings: EngineSettings) -> Runner:
    try:
        switch = position_switch(model)
        if switch and (settings.max_model_len or sys.maxsize) > switch:
            raise Unfit(f"its keys change beyond {switch} tokens, so set max_model_len={switch}")
        return CachedRunner(model, budget, int8)
    except Unfit as reason:
        notice(f"{name} runs on transformers' own cache, and not on the prefix cache: {reason}")
    try:
        return StockCacheRunner(model.float() if int8 else model, budget, int8)
    except Unfit as reason:
        notice(f"warning: {name} reads the whole text for each token, which is slow: {reason}")
        return Runner(model)
