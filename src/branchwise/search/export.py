"""Search trees as JSON. docs/formats.md describes the fields."""

from collections.abc import Sequence
from typing import Any

from branchwise.search.node import Node
from branchwise.search.tree import Tree

FORMAT_VERSION = 1


def tree_record(tree: Tree, solutions: Sequence[Node], chosen: Node | None) -> dict[str, Any]:
    merged_into = {member: node.index for node in tree.nodes for member in node.merged}
    return {
        "format_version": FORMAT_VERSION,
        "method": tree.settings.method,
        "nodes": [
            _node_record(node) | {"merged_into": merged_into.get(node)} for node in tree.nodes
        ],
        "expansions": [node.index for node in tree.expansions],
        "solutions": [node.index for node in solutions],
        "chosen": chosen.index if chosen else None,
    }


def _node_record(node: Node) -> dict[str, Any]:
    return {
        "parent": node.parent.index if node.parent else None,
        "text": node.step.text,
        "tokens": list(node.step.tokens),
        "logprob": node.step.logprob,
        "prior": node.prior,
        "score": node.score.mean if node.score else None,
        "deviation": node.score.deviation if node.score else None,
        "value": node.value if node.score else None,
        "visits": node.visits,
        "q": node.q if node.visits else None,
        "finished": node.finished,
        "pruned": node.pruned,
        "rollout": node.rollout,
    }
