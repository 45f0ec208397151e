"""The text of a reply: what is settled while a search goes on, and what to show when it is cut."""

import itertools
from collections.abc import Iterable, Sequence

from branchwise.engine.policy import Policy
from branchwise.engine.scheduler import Job
from branchwise.search.declaration import METHODS, declared
from branchwise.search.node import Node
from branchwise.search.tree import Tree
from branchwise.tasks.thinking import CLOSE, OPEN, split_thinking, without_unfinished

SHARE_BETWEEN_LOOKS = 256


def before_stops(text: str, stops: Sequence[str]) -> str:
    """Nothing inside the thinking stops a reply."""
    start = len(text) - len(split_thinking(text).reply)
    found = (text.find(stop, start) for stop in stops)
    return text[: min((at for at in found if at >= 0), default=None)]


def best_leaf(tree: Tree) -> Node:
    """For a search without an answer: a finished path, else one that met a limit, else any."""
    parents = {node.parent for node in tree.nodes}
    standing = {member for node in tree.open for member in node.members()}
    standing |= {node for node in tree.nodes if node.parent in standing}  # still to be scored
    leaves = [
        node
        for node in tree.nodes
        if node not in parents and (node in standing or node.rollout or not node.expandable)
    ]
    return max(
        leaves or [tree.root], key=lambda n: (n.finished, not n.expandable, n.value, n.length)
    )


def shared_start(tree: Tree, beyond: int = 0) -> list[int]:
    """The tokens that begin every path that could still be returned, with the prompt.

    Those are the paths that may be continued, and all that have ended, since a search falls back on
    pruned ones. It gives up as soon as they share no more than `beyond`.
    """
    continuing = (member for node in tree.open for member in node.members())
    ended = (node for node in tree.nodes if not node.expandable)
    return _common(map(Node.tokens, itertools.chain(continuing, ended)), beyond)


def _common(sequences: Iterable[list[int]], beyond: int) -> list[int]:
    common = None
    for one in sequences:
        agreed = itertools.takewhile(lambda p: p[0] == p[1], zip(common or one, one, strict=False))
        common = [token for token, _ in agreed]
        if len(common) <= beyond:
            break
    return common or []


class Parted:
    """Parts a text, as it comes, into thinking and reply."""

    def __init__(self) -> None:
        self._text, self._sent = "", (0, 0)

    def more(self, text: str, is_last: bool = False) -> tuple[str, str]:
        """What is new of each."""
        self._text += text
        thinking, reply, is_open = split_thinking(self._text)
        if not is_last and is_open:
            thinking = without_unfinished(thinking, CLOSE).rstrip()
        if not is_last and OPEN.startswith(self._text):
            reply = ""
        news = thinking[self._sent[0] :], reply[self._sent[1] :]
        self._sent = len(thinking), len(reply)
        return news


class Settled:
    """Follows a search on the engine's thread, and hands out text that cannot change any more."""

    def __init__(
        self, job: Job[list[Node]], tree: Tree, policy: Policy, stops: Sequence[str]
    ) -> None:
        self._job, self._tree, self._policy, self._stops = job, tree, policy, stops
        settings = tree.settings
        traits = declared(settings.method)
        restarts = settings.trees == "separate" or traits.restarts
        # A plug-in may come back to any node.
        self._predictable = settings.method in METHODS and not (restarts or settings.least_thinking)
        self._one_path = settings.method == "greedy" or (traits.independent and settings.n == 1)
        self._start = self._tokens = len(tree.root.step.tokens)
        self._shown = 0

    def news(self) -> str:
        if not self._predictable:
            return ""
        if self._one_path:
            drafts = self._policy.drafts(self._job)
            kept = (one for one in drafts if one.order.request.until != "length")  # not forced
            tokens = next((draft.cursor.tokens for draft in kept), [])
        else:  # the tree changes only in a turn that gave the job time
            tokens = shared_start(self._tree, self._tokens) if self._job.seconds else []
        # The whole text is decoded each time, so a long one is looked at less often.
        if len(tokens) <= self._tokens + (self._tokens - self._start) // SHARE_BETWEEN_LOOKS:
            return ""
        self._tokens = len(tokens)
        # Its end may yet be stripped, or turn out to be part of a character or of a stop.
        text = self._policy.codec.whole_text(tokens[self._start :]).rstrip("\ufffd").strip()
        undecided = max(map(len, self._stops), default=1) - 1
        text = before_stops(text, self._stops)[: max(len(text) - undecided, 0)]
        news, self._shown = text[self._shown :], max(self._shown, len(text))
        return news
