"""Training a probe, with its layers, penalties and calibration chosen on validation rollouts."""

import copy
import functools
import random
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

import torch

from branchwise.engine.runner import Runner
from branchwise.engine.states import StateReader, TokenPath, probed_layers
from branchwise.engine.trie import Meter
from branchwise.errors import InputError
from branchwise.files import Row
from branchwise.models.cards import Uncertainty, VerifierCard
from branchwise.models.loading import text_config
from branchwise.progress import notice, progress
from branchwise.reports.diagnostics import step_marks
from branchwise.tasks.format import Codec, Ending
from branchwise.training import readouts
from branchwise.training.readouts import Examples
from branchwise.training.settings import ValueTraining, VerifierSettings
from branchwise.training.targets import labelled_ends, lambda_returns, training_rows
from branchwise.verifiers.features import Features
from branchwise.verifiers.probe import Probe, Readout, flattened
from branchwise.verifiers.store import StateStore

PATHS_AT_ONCE = 256
TD_SWEEPS = 3  # each fits the returns that the sweep before it gives


class Points(NamedTuple):
    """The places in some rollouts that have a label, in order."""

    features: Features
    labels: torch.Tensor
    finished: torch.Tensor
    rollouts: torch.Tensor  # the number of each one's rollout
    groups: list[tuple[str, int]]  # its question, and how many places come before it


class PolicyStates(NamedTuple):
    """A policy, and those of its states that were stored when it was sampled."""

    runner: Runner
    codec: Codec
    store: StateStore | None = None

    def points(self, rows: Sequence[Row], kind: str, layers: Sequence[int]) -> Points:
        reader = StateReader(self.runner, layers)
        reader.store = self.store
        prompt_of = functools.lru_cache(maxsize=4096)(self.codec.prompt)
        places = [
            (number, place, end, label)
            for number, row in enumerate(rows)
            if len(prompt_of(row["question"])) + len(row["tokens"]) <= self.runner.context
            for place, (end, label) in enumerate(labelled_ends(row, kind))
        ]
        if not places:
            raise InputError(f"no rollout fits the model's context of {self.runner.context} tokens")
        parts, finished = [], []
        with progress("reading states", len(places)) as advance:
            for start in range(0, len(places), PATHS_AT_ONCE):
                paths = []
                for number, _, end, _ in places[start : start + PATHS_AT_ONCE]:
                    row = rows[number]
                    prompt, ending = prompt_of(row["question"]), self._ending(row, end)
                    closed = ending is not Ending.OPEN
                    paths.append(
                        TokenPath(prompt + row["tokens"][:end], len(prompt), closed, Meter())
                    )
                    finished.append(ending is Ending.SOLUTION)
                states, confidence = reader.read(paths)
                parts.append(Features(states.half(), confidence))
                advance(len(paths))
        return Points(
            Features.joined(parts),
            torch.tensor([float(label) for *_, label in places]),
            torch.tensor(finished),
            torch.tensor([number for number, *_ in places]),
            [(rows[number]["question"], place) for number, place, *_ in places],
        )

    def _ending(self, row: Row, end: int) -> Ending:
        if end not in row["step_ends"]:
            return Ending.OPEN
        if end < len(row["tokens"]):
            return Ending.STEP
        if row.get("finished"):
            return Ending.SOLUTION
        return self.codec.ending(row["tokens"], [0, *row["step_ends"]][-2])


class FittedProbe(NamedTuple):
    """A probe with the policy that it reads, so that it can score rollouts."""

    probe: Probe
    policy: PolicyStates

    @property
    def card(self) -> VerifierCard:
        return self.probe.card

    def save(self, folder: Path) -> None:
        self.probe.save(folder)

    @torch.no_grad()
    def score_rollouts(self, rows: Sequence[Row]) -> list[Row]:
        """Each rollout's label, and its probability and deviation after each step."""
        points = self.policy.points(rows, "value", self.probe.reads.layers)
        values, spread = self.probe(points.features, points.finished)
        low, high = self.card.score_range
        numbers, counts = points.rollouts.unique_consecutive(return_counts=True)

        def by_rollout(figures: torch.Tensor) -> list[list[float]]:
            return [own[1:].tolist() for own in (figures / (high - low)).split(counts.tolist())]

        chances = by_rollout(values - low)
        deviations = [None] * len(chances) if spread is None else by_rollout(spread.norm(dim=-1))
        return [
            {"question": rows[n]["question"], "label": rows[n]["label"]}
            | {"scores": scores, "deviations": own, "steps": step_marks(rows[n])}
            for n, scores, own in zip(numbers.tolist(), chances, deviations, strict=True)
        ]


def fit_probe(
    policy: PolicyStates,
    card: VerifierCard,
    rows: Sequence[Row],
    validation: Sequence[Row],
    settings: VerifierSettings,
    seed: int,
    may_be_blank: bool = False,
) -> tuple[Probe, list[dict[str, float]]]:
    """The card gets the layers that are chosen. Returns the loss of each fit that was tried too."""
    torch.manual_seed(seed)
    layers = probed_layers(settings.layers, text_config(policy.runner.model).num_hidden_layers)
    train = policy.points(training_rows(rows, settings, random.Random(seed)), settings.kind, layers)
    if train.labels.min() == train.labels.max():
        trouble = "the rollouts are all right or all wrong, so a probe has nothing to learn from"
        if not may_be_blank:
            raise InputError(
                f"{trouble}; check the grader and the prompt, or raise rollouts.samples"
            )
        notice(f"{trouble}, and this one gives every solution the same score")
        blank = Probe(_on_layers(card, layers[:1]))
        for weight in blank.parameters():
            torch.nn.init.zeros_(weight)
        return blank, []
    has_own_labels = settings.kind == "outcome" or (validation and validation[0].get("step_labels"))
    held_out = policy.points(validation, settings.kind if has_own_labels else "value", layers)

    # Each layer alone, and all together, judged by how they rank whole solutions.
    choices = [*dict.fromkeys([*((layer,) for layer in layers), layers])]
    curve: list[dict[str, float]] = []
    best = None
    with progress("probe", len(choices) * len(settings.penalties)) as advance:
        for choice in choices:
            probe, columns = (
                Probe(_on_layers(card, choice)),
                [layers.index(layer) for layer in choice],
            )
            examples, others = (_examples(one, probe, columns, True) for one in (train, held_out))
            for loss, merit, penalty in _penalty_path(probe.solution, examples, others, settings):
                curve.append({"step": len(curve) + 1, "loss": loss})
                if best is None or merit > best[0]:
                    best = merit, penalty, columns, copy.deepcopy(probe)
                advance()
    assert best
    (ranked, _), penalty, columns, probe = best
    notice(
        f"probe: layers {list(probe.reads.layers)} and penalty {penalty:g} rank the finished "
        f"solutions of a validation problem with an AUROC of {ranked:.3f}"
    )
    _finish(probe.solution, *(_examples(one, probe, columns, True) for one in (train, held_out)))
    if train.finished.all():
        probe.step.load_state_dict(probe.solution.state_dict())
    else:
        _fit_steps(probe, train, held_out, columns, settings)
    return probe, curve


def with_uncertainty(
    probe: Probe,
    policy: PolicyStates,
    rows: Sequence[Row],
    uncertainty: Uncertainty,
    settings: ValueTraining,
    seed: int,
) -> Probe:
    """The same values, with an uncertainty branch fitted beside them."""
    torch.manual_seed(seed)
    new = Probe(probe.card.model_copy(update={"uncertainty": uncertainty}))
    kept = {k: v for k, v in probe.state_dict().items() if not k.endswith((".learned", ".prior"))}
    new.load_state_dict(kept, strict=False)
    rows = training_rows(rows, settings, random.Random(seed))
    points = policy.points(rows, new.card.kind, new.reads.layers)
    for readout, finished in ((new.solution, True), (new.step, False)):
        examples = _examples(points, new, [*range(len(new.reads.layers))], finished)
        examples.inputs = readout.standardised(examples.inputs)
        readouts.cancel_prior(readout, examples)
    return new


def _on_layers(card: VerifierCard, layers: tuple[int, ...]) -> VerifierCard:
    assert card.probe
    return card.model_copy(update={"probe": card.probe.model_copy(update={"layers": layers})})


def _wanted(points: Points, finished: bool) -> torch.Tensor:
    """Where there are none of a kind, the others have to stand in."""
    wanted = points.finished == finished
    return wanted if wanted.any() else ~wanted


def _examples(points: Points, probe: Probe, columns: list[int], finished: bool) -> Examples:
    wanted = _wanted(points, finished)
    states, confidence = points.features
    features = Features(states[:, columns][wanted], confidence[wanted])
    groups = [
        question if finished else (question, place)
        for (question, place), own in zip(points.groups, wanted.tolist(), strict=True)
        if own
    ]
    return Examples(flattened(features, probe.reads.pools), points.labels[wanted], groups)


def _penalty_path(
    readout: Readout, train: Examples, held_out: Examples, settings: VerifierSettings
) -> Iterator[tuple[float, tuple[float, float], float]]:
    """Fits with each penalty in turn, and yields the loss, the merit and that penalty."""
    readouts.standardise(readout, train, held_out)
    for penalty in sorted(settings.penalties, reverse=True):
        loss = readouts.regress(readout, train, train.labels, penalty, settings.ranking_weight)
        yield loss, readouts.merit(readout, held_out), penalty


def _finish(readout: Readout, train: Examples, held_out: Examples) -> None:
    for examples in (train, held_out):
        examples.inputs = readout.standardised(examples.inputs)
    readouts.calibrate(readout, held_out)
    if readout.uncertainty:
        readouts.cancel_prior(readout, train)


def _fit_steps(
    probe: Probe, train: Points, held_out: Points, columns: list[int], settings: VerifierSettings
) -> None:
    examples, others = (_examples(one, probe, columns, False) for one in (train, held_out))
    fits = [
        (merit, penalty, copy.deepcopy(probe.step))
        for _, merit, penalty in _penalty_path(probe.step, examples, others, settings)
    ]
    _, penalty, probe.step = max(fits, key=lambda fit: fit[0])
    for _ in range(TD_SWEEPS * (settings.td_lambda < 1)):
        values = train.labels.clone()
        values[~train.finished] = readouts.log_odds(probe.step, examples).detach().sigmoid()
        targets = _returns(values, train, settings.td_lambda)[~train.finished]
        # Without the ranking loss, which would bring the outcomes' noise back in.
        readouts.regress(probe.step, examples, targets, penalty, ranking=0)
    readouts.calibrate(probe.step, others)
    if probe.step.uncertainty:
        readouts.cancel_prior(probe.step, examples)


def _returns(values: torch.Tensor, points: Points, td_lambda: float) -> torch.Tensor:
    sizes = points.rollouts.unique_consecutive(return_counts=True)[1].tolist()
    rollouts = zip(values.split(sizes), points.labels.split(sizes), strict=True)
    return torch.cat([lambda_returns(own[None], y[-1:], td_lambda)[0] for own, y in rollouts])
