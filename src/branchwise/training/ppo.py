"""PPO (Schulman et al. 2017) as TS-LLM's baseline, with a verifier as its critic.

A state is the text so far and an action is a token. The reward is the outcome at the last token,
less a penalty at every token for leaving the starting policy.
"""

import copy
import random
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from statistics import fmean
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from branchwise.errors import InputError
from branchwise.files import Row, atomic
from branchwise.models.loading import load_model
from branchwise.progress import notice, progress
from branchwise.solver.solver import Solver
from branchwise.tasks.problem import Problem
from branchwise.training import loop
from branchwise.training.settings import BaselineSettings, Optimisation
from branchwise.verifiers.model import Verifier

Labeller = Callable[[Sequence[Row]], list[float | None]]  # None: it is ungraded


class Experience(NamedTuple):
    """A row a rollout. Column t is about the action that follows token t."""

    ids: Tensor
    acts: Tensor  # whether the policy chose that token
    logprobs: Tensor
    advantages: Tensor
    returns: Tensor


def advantages(rewards: Tensor, values: Tensor, discount: float, gae_lambda: float) -> Tensor:
    """Generalised advantage estimates. Rewards and values are 0 after a row's last action."""
    errors = rewards + discount * torch.nn.functional.pad(values[:, 1:], (0, 1)) - values
    for step in reversed(range(errors.shape[1] - 1)):
        errors[:, step] += discount * gae_lambda * errors[:, step + 1]
    return errors


def clipped_loss(logprobs: Tensor, old: Tensor, advantage: Tensor, clip: float) -> Tensor:
    ratio = (logprobs - old).exp()
    return -torch.minimum(ratio * advantage, ratio.clamp(1 - clip, 1 + clip) * advantage).mean()


class Ppo:
    def __init__(self, solver: Solver, critic: Verifier, settings: BaselineSettings) -> None:
        """`solver` samples. It holds the starting policy, and is given each new set of weights."""
        self.solver, self.settings = solver, settings
        self.sampler = solver.engine.runners[0]
        # All stay in evaluation mode: with dropout, an unchanged policy's ratio would not be 1.
        self.policy = load_model(solver.policy).to(self.sampler.device)
        self.reference = copy.deepcopy(self.policy).requires_grad_(False)
        self.critic = critic.to(self.sampler.device).eval()
        self.rates = settings.learning_rate, settings.critic_learning_rate or settings.learning_rate
        self.optimisers = [
            loop.optimiser(model, Optimisation(optimiser=settings.optimiser, learning_rate=rate))
            for model, rate in zip([self.policy, self.critic], self.rates, strict=True)
        ]

    def train(self, problems: Sequence[Problem], label: Labeller, scratch: Path) -> loop.Curve:
        settings, seed, saved_at = self.settings, self.solver.seed, time.monotonic()
        curve = self._resume(scratch / "ppo")
        spent = int(curve[-1]["sampled"]) if curve else 0
        with progress("PPO, tokens", settings.tokens, spent) as advance:
            while spent < settings.tokens:
                rng = random.Random(f"{seed} {len(curve)}")
                rollouts = self._sample(rng.choices(problems, k=settings.problems), rng)
                labels = label(rollouts)
                rollouts = [
                    row for row, one in zip(rollouts, labels, strict=True) if one is not None
                ]
                if not (outcomes := [one for one in labels if one is not None]):
                    raise InputError("no solution of a PPO batch could be graded")
                experience = self._experience(rollouts, outcomes)
                loss = self._update(experience, 1 - spent / settings.tokens, rng)
                advance(sampled := int(experience.acts.sum()))
                spent += sampled
                figures = {"loss": loss, "reward": fmean(outcomes), "sampled": spent}
                curve.append({"step": len(curve) + 1} | figures)
                if time.monotonic() - saved_at > loop.SECONDS_BETWEEN_CHECKPOINTS:
                    self._save(scratch / "ppo", curve)
                    saved_at = time.monotonic()
        return curve

    def _sample(self, problems: Sequence[Problem], rng: random.Random) -> list[Row]:
        sampling = copy.deepcopy(self.policy)
        for weight in sampling.parameters():  # and no buffer, as RoPE's angles need float32
            weight.data = weight.data.to(self.sampler.model.dtype)
        self.sampler.adopt(sampling)
        solver = self.solver.variant(rng.getrandbits(32), method="sample", n=self.settings.samples)
        finished = solver.run(dict.fromkeys(problems), lambda _, tree: solver.search(tree))
        rollouts = [
            {"question": done.problem.question, "solution": solver.judge.text(leaf)}
            | {"finished": leaf.finished, "ids": leaf.tokens(), "length": leaf.length}
            for done in sorted(finished, key=lambda done: done.index)
            for leaf in done.output
        ]
        if not rollouts:
            raise InputError("no problem of a PPO batch fits the policy's context")
        return rollouts

    @torch.no_grad()
    def _experience(self, rollouts: Sequence[Row], outcomes: Sequence[float]) -> Experience:
        settings, device = self.settings, self.sampler.device
        ids = pad_sequence([torch.tensor(row["ids"]) for row in rollouts], True).to(device)
        last = torch.tensor([len(row["ids"]) - 2 for row in rollouts], device=device)[:, None]
        lengths = torch.tensor([row["length"] for row in rollouts], device=device)[:, None]
        columns = torch.arange(ids.shape[1] - 1, device=device)
        acts = (last - lengths < columns) & (columns <= last)

        batches = ids.split(settings.batch_size)
        logprobs = torch.cat([self._logprobs(self.policy, batch) for batch in batches])
        reference = torch.cat([self._logprobs(self.reference, batch) for batch in batches])
        values = torch.cat([self._values(batch) for batch in batches]) * acts
        rewards = settings.kl * (reference - logprobs) * acts
        rewards += (columns == last) * torch.tensor(outcomes, device=device)[:, None]
        advantage = advantages(rewards, values, settings.discount, settings.gae_lambda)
        whitened = (advantage - advantage[acts].mean()) / (advantage[acts].std(correction=0) + 1e-6)
        return Experience(ids, acts, logprobs, whitened, advantage + values)

    def _update(self, experience: Experience, share_left: float, rng: random.Random) -> float:
        settings, count, losses = self.settings, len(experience.ids), []
        for optimiser, rate in zip(self.optimisers, self.rates, strict=True):
            for group in optimiser.param_groups:
                group["lr"] = rate * share_left
        for _ in range(settings.passes):
            for rows in torch.tensor(rng.sample(range(count), count)).split(settings.batch_size):
                old = Experience(*(tensor[rows] for tensor in experience))
                logprobs, values = self._logprobs(self.policy, old.ids), self._values(old.ids)
                at = old.acts
                loss = clipped_loss(
                    logprobs[at], old.logprobs[at], old.advantages[at], settings.clip
                )
                loss = loss + ((values - old.returns)[at] ** 2).mean()
                loss.backward()
                for model, optimiser in zip(
                    [self.policy, self.critic], self.optimisers, strict=True
                ):
                    torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
                    optimiser.step()
                    model.zero_grad()
                losses.append(loss.item())
        return fmean(losses)

    def _logprobs(self, model: Any, ids: Tensor) -> Tensor:
        logits = model(ids[:, :-1], use_cache=False).logits / (
            self.solver.settings.temperature or 1
        )
        picked: Tensor = logits.gather(2, ids[:, 1:, None])[..., 0] - logits.logsumexp(dim=-1)
        return picked

    def _values(self, ids: Tensor) -> Tensor:
        low, high = self.critic.card.score_range
        values: Tensor = (self.critic(ids[:, :-1])[0] - low) / (high - low)
        return values

    def _save(self, path: Path, curve: loop.Curve) -> None:
        states = [part.state_dict() for part in (self.policy, self.critic, *self.optimisers)]
        with atomic(path) as draft:
            torch.save([curve, *states], draft)

    def _resume(self, path: Path) -> loop.Curve:
        if not path.exists():
            return []
        curve, *states = torch.load(path, weights_only=True)
        for part, state in zip((self.policy, self.critic, *self.optimisers), states, strict=True):
            part.load_state_dict(state)
        notice(f"PPO: resuming after step {len(curve)}")
        return list(curve)
