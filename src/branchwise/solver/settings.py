"""Everything that `solve --set` and an entry of `searches` can say."""

from typing import Any

from pydantic import field_validator

from branchwise.engine.model_settings import (
    FUNCTION,
    FUNCTIONS,
    POLICY_STATES,
    PROMPTED,
    PROMPTED_TOP_TOKENS,
    Needs,
    needs_no_model,
    reward_format,
)
from branchwise.engine.settings import BACKENDS, EngineSettings
from branchwise.errors import InputError
from branchwise.search.declaration import METHODS, declared
from branchwise.search.methods.sample import SAMPLES
from branchwise.search.registry import Method, load_method
from branchwise.search.settings import SearchSettings


class SolverSettings(SearchSettings, EngineSettings):
    verifier: tuple[str, ...] = ()
    """The verifier, or several that form an ensemble."""
    outcome_verifier: str | None = None
    """A verifier that scores finished paths in place of `verifier`."""
    embedder: str | None = None
    """For merging by embedding: a sentence-transformers model, an entry of `embedders`, or
    `policy-states` for the policy's own hidden states."""

    @field_validator("verifier", mode="before")
    @classmethod
    def _one_or_many(cls, value: Any) -> Any:
        return [value] if isinstance(value, str) else value or ()

    @property
    def has_verifier(self) -> bool:
        return bool(self.verifier or self.outcome_verifier)

    @property
    def trained_verifiers(self) -> list[str]:
        names = [*self.verifier, self.outcome_verifier]
        return [
            name for name in names if name and not needs_no_model(name) and not reward_format(name)
        ]

    @property
    def models(self) -> list[str]:
        """The folders and Hub ids that it loads, apart from the policy."""
        public = (reward_format(name) for name in [*self.verifier, self.outcome_verifier] if name)
        embedders = [self.embedder] if self.embedder and self.embedder != POLICY_STATES else []
        return [*self.trained_verifiers, *(found[1] for found in public if found), *embedders]

    @property
    def code(self) -> list[str]:
        """The `module:name` of all that these settings have found by name."""
        verifiers = [name for name in [*self.verifier, self.outcome_verifier] if name]
        functions = [name.removeprefix(FUNCTION) for name in verifiers if needs_no_model(name)]
        names = [METHODS.get(self.method, self.method), self.aggregate or ""]
        names.append(BACKENDS.get(self.backend, self.backend))
        return [name for name in [*names, *(FUNCTIONS.get(f, f) for f in functions)] if ":" in name]

    def most_sampled(self, problems: int) -> int | None:
        """The tokens that so many searches sample at most, if that is known beforehand."""
        solutions = {"greedy": 1, "sample": self.n or (0 if self.budget else SAMPLES)}
        each = solutions.get(self.method, 0) * self.max_tokens, self.budget or 0
        limits = [problems * limit for limit in each] + [getattr(self, "file_budget", None) or 0]
        return min(filter(None, limits), default=None)

    def needs_of_policy(self) -> dict[str, Needs]:
        """By the setting that has the need."""
        method = declared(self.method)
        expands = "node" in (method.reads or ())
        needs = {f"method={self.method}": Needs(method.needs_priors, continuing=expands)}
        if self.limits_thinking:
            needs["a limit on thinking"] = Needs(self.exits_thinking, continuing=True)
        if self.node == "token":
            needs["node=token"] = Needs(True, max(self.width, self.root_width or 0))
        if PROMPTED in [*self.verifier, self.outcome_verifier]:
            needs[f"verifier={PROMPTED}"] = Needs(True, PROMPTED_TOP_TOKENS)
        return needs

    def check(self, components: dict[str, int]) -> Method:
        """The method, if all can work with the trained verifiers' posteriors of these sizes."""
        method = load_method(self, self.has_verifier)
        if self.needs_embedder and not self.embedder:
            raise InputError(f"merge={self.merge} needs an embedder")
        if self.embedder == POLICY_STATES and not self.host.has_states:
            raise InputError(f"embedder={POLICY_STATES} needs backend=torch, which has the states")
        if not self.needs_uncertainty:
            return method
        setting = (
            f"select={self.select}" if self.select != "value" else f"aggregate={self.aggregate}"
        )
        if len(self.verifier) < 2 and not components.get("".join(self.verifier)):
            raise InputError(
                f"{setting} needs a verifier with uncertainty: one trained with `uncertainty`, "
                "or several as an ensemble"
            )
        if self.outcome_verifier:
            raise InputError(f"{setting} draws from one posterior, so unset outcome_verifier")
        return method
