"""The policy on vLLM, in a child process."""

from typing import Annotated, Any

from pydantic import Field, PositiveInt

from branchwise.engine.backend import Backend, Site
from branchwise.settings import Harmless, Settings


class VllmOptions(Settings):
    tensor_parallel: Annotated[PositiveInt, Harmless] = 1
    """The number of devices for vLLM."""
    memory_share: Annotated[float, Harmless] = Field(0.5, gt=0, le=1)
    """The share of each device, or on a CPU of all memory, that vLLM takes. The verifiers need
    the rest."""


class Vllm(Backend):
    Options = VllmOptions
    takes_tokens = loads_weights = True
    served_scores = ("confidence",)

    @classmethod
    def load(cls, site: Site) -> Any:
        from branchwise.engine.policies.vllm import VllmPolicy

        return VllmPolicy(site)
