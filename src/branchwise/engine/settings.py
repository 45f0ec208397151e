"""Settings of where and how fast the models run."""

from pathlib import Path
from typing import Any, Literal, NamedTuple, Self
from urllib.parse import urlsplit

from pydantic import Field, PositiveInt, field_validator, model_validator

from branchwise.settings import Settings, unknown

PROMPTED = "prompted"  # in place of a verifier folder: the policy judges its own steps
PROMPTED_TOP_TOKENS = 20  # among which a policy that is not on torch has to say yes or no
# Scores that need no training, each with the feature of a path that it is.
CONFIDENCE_SCORES = {"confidence": "confidence", "self-certainty": "self_certainty"}
POLICY_STATES = "policy-states"  # in place of an embedder
STATES_DISTANCE = 0.005  # their `merge_distance`, as all states point much the same way
PUBLIC_TESTS = "public-tests"
FUNCTIONS = {PUBLIC_TESTS: "branchwise.tasks.grading.programs:public_tests"}
FUNCTION = "function:"  # before the `module:name` of a user's own
BACKENDS = ("torch", "vllm", "remote", "chat")
CLASSIFIER = "classifier"
REWARD_FORMATS = ("math-shepherd", "rlhflow", "qwen", "skywork", "trl", CLASSIFIER)


def needs_no_model(verifier: str) -> bool:
    return verifier in (PROMPTED, *CONFIDENCE_SCORES, *FUNCTIONS) or verifier.startswith(FUNCTION)


def reward_format(verifier: str) -> tuple[str, str] | None:
    """The format and the model of a public reward model, which is named FORMAT:MODEL."""
    form, colon, model = verifier.partition(":")
    return (form, model) if colon and form in REWARD_FORMATS else None


class Needs(NamedTuple):
    """What a search wants of its back end, beyond whole solutions."""

    logprobs: bool = False
    top_tokens: int = 0
    continuing: bool = False  # a solution that has been begun


class EngineSettings(Settings):
    backend: str = "torch"
    """Where the policy runs: `torch`, `vllm`, `remote`, `chat`, or your own `module:Class`.
    Verifiers always run on torch."""
    batch: PositiveInt = 64
    """The number of problems in flight."""
    cache: bool = True
    """Whether to use the prefix cache. Without it, every token costs a full forward pass."""
    cache_mb: float | None = Field(None, gt=0)
    """The cache's size for all models together. Unset, it is 2,048 on a CPU and 60% of the free
    memory on CUDA."""
    device: str = "auto"
    """A torch device, such as `cpu` or `cuda:1`."""
    device_map: Literal["auto", "balanced", "sequential"] | None = None
    """Spreads the policy over several devices."""
    verifier_devices: str | None = None
    """Devices for the verifiers, separated by commas and used in turn."""
    dtype: Literal["auto", "float32", "bfloat16", "float16", "int8"] = "float32"
    """The precision. `auto` is [int8](speed.md#precision) where that is fastest, else bfloat16 on a
    processor with AVX-512 BF16 or a GPU from Ampere on, and else float32."""
    free_rows: int | None = Field(None, ge=0)
    """A decoding step with fewer rows is filled up with guessed tokens and with a vote's next
    draws, which speeds up a single question. Unset, it is 16 for a model on a CPU that is at least
    512 wide, and otherwise 0."""
    keep_draws: str | None = None
    """A folder on a local disk in which draws, and what probes read of them, are kept. Any later
    search that makes the same draw replays it. Delete the folder to get the space back."""
    trust_remote_code: bool = False
    """Whether a model's own code may run."""
    confidence_window: PositiveInt = 2048
    """The verifiers `confidence` and `self-certainty` give the lowest mean of so many tokens."""
    reward_separator: str = "\n"
    """What ended a step when a `trl:` reward model was trained."""

    # vLLM
    max_model_len: PositiveInt | None = None
    """The context to use. Unset, it is the model's whole context."""
    tensor_parallel: PositiveInt = 1
    """The number of devices for vLLM."""
    memory_share: float = Field(0.5, gt=0, le=1)
    """The share of each device that vLLM takes. The verifiers need the rest."""

    # Servers
    urls: tuple[str, ...] = ()
    """The servers of `remote` or `chat`, used in turn. Settings are stored, so a URL may hold no
    password or query."""
    served_as: str | None = None
    """The model's name on the server. Unset, it is the server's only model, or else the policy's
    name."""
    api_key_variable: str | None = Field(None, pattern=r"^[A-Z_][A-Z\d_]*$")
    """The environment variable that holds the server's key. Unset, `OPENAI_API_KEY` goes to
    `https://api.openai.com`, and no key goes anywhere else."""
    concurrency: PositiveInt = 32
    """The number of requests in flight, over all servers."""
    timeout: float = Field(120, gt=0)
    """The seconds of silence after which a request has failed."""
    retries: int = Field(5, ge=0)
    """How often a request is tried again. Pauses double from 0.25 seconds or follow `Retry-After`,
    up to two minutes."""

    def is_model(self, policy: str) -> bool:
        """Whether a policy's name is a folder or a Hub id, and not only a server's name for it."""
        return self.backend in ("torch", "vllm", "remote") or Path(policy).is_dir()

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
        if self.backend not in BACKENDS and ":" not in self.backend:
            raise ValueError(unknown("backend", self.backend, BACKENDS))
        if (self.backend in ("remote", "chat")) != bool(self.urls):
            raise ValueError("urls and backend=remote or backend=chat go together")
        if self.keep_draws and self.backend != "torch":
            raise ValueError("keep_draws is for backend=torch, whose draws repeat")
        if self.dtype == "int8" and (self.backend == "vllm" or not self.cache or self.device_map):
            raise ValueError("dtype=int8 is for torch, with its cache and without device_map")
        return self
