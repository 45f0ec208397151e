"""Settings of where and how fast the models run."""

from typing import Any, Literal, Self
from urllib.parse import urlsplit

from pydantic import Field, PositiveInt, field_validator, model_validator

from branchwise.settings import Settings

PROMPTED = "prompted"  # in place of a verifier folder: the policy judges its own steps
PROMPTED_TOP_TOKENS = 20  # among which a policy that is not on torch has to say yes or no
CLASSIFIER = "classifier"
REWARD_FORMATS = ("math-shepherd", "rlhflow", "qwen", "skywork", "trl", CLASSIFIER)


def reward_format(verifier: str) -> tuple[str, str] | None:
    """The format and the model of a public reward model, which is named FORMAT:MODEL."""
    form, colon, model = verifier.partition(":")
    return (form, model) if colon and form in REWARD_FORMATS else None


class EngineSettings(Settings):
    backend: Literal["torch", "vllm", "remote"] = "torch"  # the policy's; verifiers run on torch
    batch: PositiveInt = 64  # problems in flight
    cache: bool = True  # False: the plain path
    cache_mb: float | None = Field(None, gt=0)  # for all models together
    device: str = "auto"
    device_map: Literal["auto", "balanced", "sequential"] | None = None  # for the policy
    verifier_devices: str | None = None  # comma-separated, dealt out to the verifiers in turn
    dtype: Literal["float32", "bfloat16", "float16"] = "float32"
    trust_remote_code: bool = False
    reward_separator: str = "\n"  # what ended a step when a `trl:` reward model was trained

    # vLLM
    tensor_parallel: PositiveInt = 1
    memory_share: float = Field(0.5, gt=0, le=1)  # of each device; the verifiers need the rest

    # Servers
    urls: tuple[str, ...] = ()
    served_as: str | None = None  # None: the server's only model, or else the policy's name
    api_key_variable: str = Field("OPENAI_API_KEY", pattern=r"^[A-Z_][A-Z\d_]*$")
    concurrency: PositiveInt = 32  # requests in flight, over all servers
    timeout: float = Field(120, gt=0)  # seconds of silence
    retries: int = Field(5, ge=0)

    @field_validator("urls", mode="before")
    @classmethod
    def _plain_urls(cls, value: Any) -> Any:
        urls = value.split(",") if isinstance(value, str) else value
        for url in map(urlsplit, map(str, urls if isinstance(urls, list | tuple) else ())):
            # Settings are stored with results, so they are no place for a secret.
            if url.scheme not in ("http", "https") or "@" in url.netloc or url.query:
                raise ValueError("expected http(s)://HOST/v1, without a password or a query")
        return urls

    @model_validator(mode="after")
    def _check_backend(self) -> Self:
        if (self.backend == "remote") != bool(self.urls):
            raise ValueError("backend=remote and urls go together")
        return self
