"""What a search method says of itself, and finding one by its name."""

import pkgutil
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

from pydantic import BaseModel

from branchwise.plugins import resolve
from branchwise.search.tree_settings import THINKING_KEYS

Function = TypeVar("Function", bound=Callable[..., Any])

# Each file in methods/ has a function of its own name.
METHODS = {
    module.name.replace("_", "-"): f"{__package__}.methods.{module.name}:{module.name}"
    for module in pkgutil.iter_modules([str(Path(__file__).with_name("methods"))])
}

# The settings that the tree reads on a method's behalf.
ALWAYS = (
    *("method", "options", "budget", "max_tokens", "finish_at_limit", "trees", "confidence"),
    *("aggregate", "normalise", "sharpness", "path_score", *sorted(THINKING_KEYS)),
    *("calibration", "neutral", "json_schema", "least_confidence", "escalate_below", "efforts"),
)
SAMPLING = ("n", "temperature", "top_k", "top_p", "early_stop", "stop_confidence", "window")
EXPANDING = (*SAMPLING, "node", "depth", "step_tokens", "merge", "merge_distance", "merge_clusters")
SELECTING = (*EXPANDING, "select", "thompson_tries", "merge_value")
WIDTHS = ("width", "root_width")


class Declaration(NamedTuple):
    needs_verifier: bool = False
    needs_priors: bool = False  # the log-probabilities of the steps
    options: type[BaseModel] | None = None
    reads: frozenset[str] | None = None  # None: it may read any setting
    independent: bool = False  # its solutions are whole samples, drawn one after another
    keeps_beam: bool = False  # without `n`, it returns `beam` solutions
    restarts: bool = False  # it comes back to the question after expanding it
    clears_trees: bool = False  # it takes trees=cleared


def method(
    *,
    needs_verifier: bool = False,
    needs_priors: bool = False,
    options: type[BaseModel] | None = None,
    reads: Iterable[str] | None = None,
    **traits: bool,
) -> Callable[[Function], Function]:
    """Declares what a search method needs, which is checked before any model loads.

    The fields of `options` become settings, and the method finds them in `tree.options`. If
    `reads` lists the search settings that it uses, users are warned of any others that they set.
    """
    own = options.model_fields if options else ()
    read = None if reads is None else frozenset([*ALWAYS, *reads, *own])

    def declare(function: Function) -> Function:
        vars(function)["declaration"] = Declaration(
            needs_verifier, needs_priors, options, read, **traits
        )
        return function

    return declare


def declared(name: str) -> Declaration:
    return getattr(resolve("method", name, METHODS), "declaration", Declaration())
