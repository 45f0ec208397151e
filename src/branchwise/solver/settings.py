"""Everything that `solve --set` and an entry of `searches` can say."""

from typing import Any

from pydantic import field_validator

from branchwise.engine.settings import PROMPTED, PROMPTED_TOP_TOKENS, EngineSettings, reward_format
from branchwise.errors import InputError
from branchwise.search.run import USE_PRIORS, Method, load_method
from branchwise.search.settings import SearchSettings


class SolverSettings(SearchSettings, EngineSettings):
    verifier: tuple[str, ...] = ()  # several form an ensemble
    outcome_verifier: str | None = None  # scores finished paths, in place of `verifier`
    embedder: str | None = None

    @field_validator("verifier", mode="before")
    @classmethod
    def _one_or_many(cls, value: Any) -> Any:
        return [value] if isinstance(value, str) else value or ()

    @property
    def trained_verifiers(self) -> list[str]:
        names = [*self.verifier, self.outcome_verifier]
        return [name for name in names if name and name != PROMPTED and not reward_format(name)]

    def needs_of_policy(self) -> dict[str, tuple[bool, int]]:
        """By setting: whether it needs log-probabilities, and how many top tokens."""
        needs = {f"method={self.method}": (self.method in USE_PRIORS, 0)}
        if self.node == "token":
            needs["node=token"] = True, max(self.width, self.root_width or 0)
        if PROMPTED in [*self.verifier, self.outcome_verifier]:
            needs[f"verifier={PROMPTED}"] = True, PROMPTED_TOP_TOKENS
        return needs

    def check(self, components: dict[str, int]) -> Method:
        """The method, if all can work with the trained verifiers' posteriors of these sizes."""
        method = load_method(self, has_verifier=bool(self.verifier or self.outcome_verifier))
        if self.needs_embedder and not self.embedder:
            raise InputError(f"merge={self.merge} needs an embedder")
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
