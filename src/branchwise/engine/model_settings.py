"""The settings of where and how fast the models run that every back end has."""

from typing import Annotated, Any, Literal, NamedTuple

from pydantic import Field, PositiveInt

from branchwise.settings import Harmless, Settings

PROMPTED = "prompted"  # in place of a verifier folder: the policy judges its own steps
PROMPTED_TOP_TOKENS = 20  # among which a policy that is not on torch has to say yes or no
# Scores that need no training, each with the feature of a path that it is.
CONFIDENCE_SCORES = {"confidence": "confidence", "self-certainty": "self_certainty"}
POLICY_STATES = "policy-states"  # in place of an embedder
STATES_DISTANCE = 0.005  # their `merge_distance`, as all states point much the same way
PUBLIC_TESTS = "public-tests"
FUNCTIONS = {PUBLIC_TESTS: "branchwise.tasks.grading.programs:public_tests"}
FUNCTION = "function:"  # before the `module:name` of a user's own
CLASSIFIER = "classifier"
REWARD_FORMATS = ("math-shepherd", "rlhflow", "qwen", "skywork", "trl", CLASSIFIER)


def needs_no_model(verifier: str) -> bool:
    return verifier in (PROMPTED, *CONFIDENCE_SCORES, *FUNCTIONS) or verifier.startswith(FUNCTION)


def reward_format(verifier: str) -> tuple[str, str] | None:
    """The format and the model of a public reward model, which is named FORMAT:MODEL."""
    form, colon, model = verifier.partition(":")
    return (form, model) if colon and form in REWARD_FORMATS else None


class OfScores:
    """Marks a setting that changes scores, and no draw."""


class Needs(NamedTuple):
    """What a search wants of its back end, beyond whole solutions."""

    logprobs: bool = False
    top_tokens: int = 0
    continuing: bool = False  # a solution that has been begun


class ModelSettings(Settings):
    backend: str = "torch"
    """Where the policy runs: `torch`, `vllm`, `remote`, `chat`, or your own `module:Class`.
    Verifiers always run on torch."""
    backend_options: dict[str, Any] = {}
    """The options that your own back end declares. Each may also be set like any other key."""
    batch: Annotated[PositiveInt, Harmless] = 64
    """The number of problems in flight."""
    cache: Annotated[bool, Harmless] = True
    """Whether to use the prefix cache. Without it, every token costs a full forward pass."""
    cache_mb: Annotated[float | None, Harmless] = Field(None, gt=0)
    """The cache's size for all models together. Unset, it is 2,048 on a CPU and 60% of the free
    memory on CUDA."""
    device: Annotated[str, Harmless] = "auto"
    """A torch device, such as `cpu` or `cuda:1`."""
    device_map: Annotated[Literal["auto", "balanced", "sequential"] | None, Harmless] = None
    """Spreads the policy over several devices."""
    verifier_devices: Annotated[str | None, Harmless] = None
    """Devices for the verifiers, separated by commas and used in turn."""
    dtype: Literal["auto", "float32", "bfloat16", "float16", "int8"] | None = None
    """The precision. Unset, a policy runs in [int8](speed.md#precision) where that is fastest, and
    all else in float32. `auto` puts bfloat16 in the place of float32, on a processor with AVX-512
    BF16 or a GPU from Ampere on."""
    free_rows: Annotated[int | None, Harmless] = Field(None, ge=0)
    """A decoding step with fewer rows is filled up with guessed tokens and with a vote's next
    draws, which speeds up a single question. Unset, it is 16 for a model on a CPU that is at least
    512 wide, and otherwise 0."""
    keep_draws: Annotated[str | None, Harmless] = None
    """A folder in which draws, and what probes read of them, are kept. Any later search that makes
    the same draw replays it. Unset, stages use `.progress/draws`, and an empty text turns it off.
    Delete the folder to get the space back."""
    trust_remote_code: bool = False
    """Whether a model's own code may run."""
    confidence_window: Annotated[PositiveInt, OfScores] = 2048
    """The verifiers `confidence` and `self-certainty` give the lowest mean of so many tokens."""
    reward_separator: Annotated[str, OfScores] = "\n"
    """What ended a step when a `trl:` reward model was trained."""

    max_model_len: PositiveInt | None = None
    """The context to use. Unset, it is the model's whole context."""

    concurrency: Annotated[PositiveInt, Harmless] = 32
    """The number of requests in flight, over all servers."""
