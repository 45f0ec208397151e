"""The best search for a budget, chosen on validation problems with Optuna."""

import contextlib
import math
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from statistics import fmean
from typing import Any

import optuna
from optuna.storages.journal import JournalFileBackend, JournalStorage

from branchwise.errors import InputError
from branchwise.files import Row
from branchwise.progress import notice, progress
from branchwise.rows import SolveRow
from branchwise.search.settings import SearchSettings
from branchwise.solver.choosing import Showing, choose
from branchwise.solver.solver import Solver
from branchwise.tasks.problem import Problem

METHODS = (
    "litesearch",
    "widening",
    "best-first",
    "beam",
    "mcts-rollout",
    "dfs",
    "rebase",
    "sample",
)
RUNGS = 4  # parts of the problems, after each of which a weak trial is dropped
FINALISTS = 3
FINAL_SEEDS = (1, 2)  # the best of many trials owes something to luck, so it has to win again
WEIGHINGS: list[Row] = [{}, {"normalise": "odds"}, {"aggregate": "best"}, {"aggregate": "majority"}]
# The cheapest first, as the first of equals wins.
STOPPINGS: list[Row] = [{"early_stop": "beta", "stop_confidence": p} for p in (0.8, 0.9, 0.95)] + [
    {}
]
UNSET = SearchSettings().model_dump()


def narrowed(settings: SearchSettings, budget: int) -> Row:
    """Widths cut in proportion to a smaller budget, or the first steps would use it all."""
    if not settings.budget or budget >= settings.budget:
        return {}
    breadth = "beam" if settings.traits.keeps_beam else "width"
    widths = settings.model_dump(include={"root_width", breadth}, exclude_none=True)
    return {key: math.ceil(width * budget / settings.budget) for key, width in widths.items()}


class Tuner:
    def __init__(
        self,
        solver: Solver,
        problems: Sequence[Problem],
        budget: int,
        quality: Callable[[Sequence[SolveRow]], list[float]],
    ) -> None:
        self.solver, self.problems, self.budget, self.quality = solver, problems, budget, quality
        if not (solver.settings.verifier or solver.settings.outcome_verifier):
            raise InputError("tuning needs a verifier, and the recommended search has none")
        # What describes the task, and not the method, stays as it is.
        kept = {"node", "depth", "step_tokens", "max_tokens", "finish_at_limit", "top_k", "top_p"}
        kept |= {"path_score", "thinking_budget", "least_thinking"}
        self.fixed = solver.settings.model_dump(include=kept, exclude_unset=True)

    def variant(self, settings: Mapping[str, Any], seed: int = 0) -> Solver:
        search = UNSET | self.fixed | dict(settings) | {"budget": self.budget}
        return self.solver.variant(self.solver.seed + seed, **search)

    def winner(
        self, rivals: Sequence[Row], trials: int, journal: Path, stored: Row | None = None
    ) -> Row:
        """The winner on validation. `rivals` go straight to the final.

        `stored` has the `n` and the `temperature` of the samples that the store holds already.
        """
        optuna.logging.set_verbosity(optuna.logging.WARNING)
        study = optuna.create_study(
            study_name="tune",
            storage=JournalStorage(JournalFileBackend(str(journal))),
            load_if_exists=True,
            direction="maximize",
            sampler=optuna.samplers.TPESampler(
                seed=self.solver.seed, n_startup_trials=len(METHODS)
            ),
            pruner=optuna.pruners.MedianPruner(n_startup_trials=2),
        )
        for method in METHODS:
            study.enqueue_trial({"method": method}, skip_if_exists=True)
        rivals = [*rivals, *(self._best_replayed(stored) if stored else ())]
        done = sum(trial.state.name in ("COMPLETE", "PRUNED") for trial in study.trials)
        with progress("trials", trials, done) as advance:
            study.optimize(self._trial, max(trials - done, 0), callbacks=[lambda *_: advance()])

        whole = study.get_trials(states=[optuna.trial.TrialState.COMPLETE])
        whole.sort(key=lambda trial: -(trial.value or 0))
        finalists = [*rivals, *(trial.user_attrs["settings"] for trial in whole[:FINALISTS])]
        scores = []
        for settings in finalists:
            runs = [self._solve(settings, self.problems, seed) for seed in FINAL_SEEDS]
            scores.append(fmean(map(fmean, runs)))
            notice(f"{scores[-1]:.3f} on validation: {settings}")
        return self.fixed | finalists[choose(dict(enumerate(map(Showing, scores))))]

    def _best_replayed(self, stored: Row) -> list[Row]:
        """The best of the votes that the stored samples answer, and so sample nothing."""
        vote = {"method": "sample"} | stored
        rules = [vote | weighing | stopping for weighing in WEIGHINGS for stopping in STOPPINGS]
        scores = [fmean(self._solve(rule, self.problems)) for rule in rules]
        notice(f"replayed {len(rules)} votes on the stored samples; the best has {max(scores):.3f}")
        return [rules[choose(dict(enumerate(map(Showing, scores))))]]

    def _trial(self, trial: optuna.Trial) -> float:
        trial.set_user_attr("settings", settings := self._suggest(trial))
        with contextlib.suppress(InputError):  # such as a method that the back end cannot serve
            scores: list[float] = []
            for rung in range(RUNGS):
                scores += self._solve(settings, self.problems[rung::RUNGS])
                trial.report(fmean(scores), rung)
                if rung < RUNGS - 1 and trial.should_prune():
                    break
            else:
                return fmean(scores)
        raise optuna.TrialPruned

    def _solve(self, settings: Row, problems: Sequence[Problem], seed: int = 0) -> list[float]:
        results = self.variant(settings, seed).solve_many(problems)
        return self.quality([result.row() for result in results])

    def _suggest(self, trial: optuna.Trial) -> Row:
        engine = self.solver.engine
        method = trial.suggest_categorical("method", METHODS)
        settings: Row = {
            "method": method,
            "temperature": round(trial.suggest_float("temperature", 0.3, 1.1, step=0.1), 1),
            "aggregate": trial.suggest_categorical("aggregate", ["best", "weighted"]),
        }
        if method == "sample":
            return settings
        merges = ["exact", "embedding"] if self.solver.settings.embedder else ["exact"]
        settings["merge"] = trial.suggest_categorical("merge", merges)
        if engine.verifier and engine.verifier.components and len(engine.scorers) == 1:
            settings["select"] = trial.suggest_categorical("select", ["value", "ucb", "thompson"])
            if settings["select"] == "ucb":
                settings["confidence"] = round(trial.suggest_float("confidence", 0.1, 1), 2)
        if method == "rebase":
            settings["rebase_temperature"] = trial.suggest_categorical("softness", [0.05, 0.2])
            return settings | {"n": trial.suggest_int("samples", 4, 64, log=True)}
        if method == "widening":
            width = trial.suggest_int("wave", 1, 4)
            return settings | {"root_width": 3 * width, "width": width}
        settings["root_width"] = trial.suggest_int("root_width", 4, 64, log=True)
        settings["width"] = trial.suggest_int("width", 2, 16, log=True)
        if method == "beam":
            return settings | {"beam": trial.suggest_int("beam", 1, 16, log=True)}
        if method == "litesearch":
            return settings | {"expected_accuracy": trial.suggest_categorical("sure", [0.9, 0.99])}
        if method == "mcts-rollout":
            settings["c_init"] = trial.suggest_categorical("c_init", [0.1, 0.3, 1.0, 3.0])
        return settings | {"n": trial.suggest_int("n", 1, 8, log=True)}
