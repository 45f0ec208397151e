"""Settings that change how fast the engine runs, and not what it finds."""

from typing import Literal

from pydantic import Field, PositiveInt

from branchwise.settings import Settings

PROMPTED = "prompted"  # in place of a verifier folder: the policy judges its own steps


class EngineSettings(Settings):
    batch: PositiveInt = 64  # problems in flight
    cache: bool = True  # False: the plain path
    cache_mb: float | None = Field(None, gt=0)  # for all models together
    device: str = "auto"
    verifier_devices: str | None = None  # comma-separated, dealt out to the verifiers in turn
    dtype: Literal["float32", "bfloat16", "float16"] = "float32"
