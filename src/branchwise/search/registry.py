"""Methods by name, and the promises that are kept for all of them."""

from collections.abc import Callable

from branchwise.errors import InputError
from branchwise.plugins import resolve
from branchwise.search.declaration import METHODS, declared
from branchwise.search.node import Node
from branchwise.search.requests import Search
from branchwise.search.settings import SearchSettings
from branchwise.search.tree import OutOfBudget, Tree
from branchwise.search.tree_settings import SCORED_AGGREGATIONS

Method = Callable[[Tree], Search[list[Node]]]

MOST_WITHOUT_BUDGET = 1_000_000


def load_method(settings: SearchSettings, has_verifier: bool) -> Method:
    """The method that the settings name, once they are seen to fit together."""
    method: Method = resolve("method", settings.method, METHODS)
    if ":" in (settings.aggregate or ""):
        resolve("aggregation", str(settings.aggregate), {})
    if settings.trees == "cleared" and not settings.traits.clears_trees:
        raise InputError("trees=cleared is for mcts-alpha: other methods would repeat themselves")
    for key in ("n", "beam", "width", "root_width", "rollouts", "wave", "window", "warm_up"):
        if not settings.budget and (getattr(settings, key) or 0) > MOST_WITHOUT_BUDGET:
            raise InputError(f"{key}: the most without a budget is {MOST_WITHOUT_BUDGET:,}")
    needs = {
        f"method={settings.method}": declared(settings.method).needs_verifier,
        f"aggregate={settings.aggregate}": settings.aggregate in SCORED_AGGREGATIONS,
        f"select={settings.select}": settings.select != "value",
    }
    if settings.thinking_exit == "probe" and not has_verifier:
        raise InputError("thinking_exit=probe needs a verifier that has learned forced answers")
    if not has_verifier and (setting := next((key for key in needs if needs[key]), None)):
        raise InputError(
            f"{setting} needs a verifier: name a trained one, or `prompted` to let the policy judge"
        )
    return method


def search(tree: Tree, method: Method) -> Search[list[Node]]:
    """The solutions that a method finds: at worst, the best that it happened to finish."""
    settings = tree.settings
    solutions: list[Node] = []
    try:
        if settings.trees == "separate":
            tree.settings = settings.model_copy(update={"n": 1})
            for number in range(settings.n or 1):
                if tree.tokens_left <= 0 or tree.settled():
                    raise OutOfBudget
                tree.root = tree.new_root() if number else tree.root
                solutions += yield from method(tree)
        else:
            solutions = yield from method(tree)
        cut_short = False
    except OutOfBudget:
        cut_short = True
    tree.settings = settings

    if cut_short or not any(node.finished for node in solutions):
        taken = {member for node in tree.nodes for member in node.merged} | {*solutions}
        others = [node for node in tree.nodes if node.finished and node not in taken]
        yield from tree.score(others)
        is_beam = declared(settings.method).keeps_beam
        most = settings.n or (settings.beam if is_beam else len(tree.nodes))
        wanted = max(most - sum(node.finished for node in solutions), 0)
        solutions += sorted(others, key=lambda node: -node.value)[:wanted]
    yield from tree.score([node for node in solutions if node.finished])
    return solutions
