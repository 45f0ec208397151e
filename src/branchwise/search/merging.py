"""Which new siblings count as one state (Fetch, section 3.1.1)."""

import statistics
import warnings
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence

import numpy as np

from branchwise.search.node import Node
from branchwise.search.requests import Embed, Search
from branchwise.search.tree_settings import TreeSettings

MERGED_VALUE: dict[str, Callable[[list[float]], float]] = {
    "max": max,
    "mean": statistics.fmean,
    "min": min,
}


def merge(broods: Sequence[list[Node]], settings: TreeSettings) -> Search[list[list[Node]]]:
    """Each brood of siblings with one node a state: the best member, standing for the rest."""
    steps = [_comparable(brood, settings) for brood in broods]
    vectors: dict[Node, np.ndarray] = {}
    if settings.needs_embedder and (nodes := [node for own in steps for node in own.values()]):
        texts = [text for own in steps for text in own]
        vectors = dict(zip(nodes, (yield Embed(texts, nodes)), strict=True))
    merged = []
    for brood, own in zip(broods, steps, strict=True):
        groups = _groups(brood, _cluster(own, vectors, settings), settings)
        merged.append([_hyper_node(group, settings) for group in groups])
    return merged


def _comparable(brood: list[Node], settings: TreeSettings) -> dict[str, Node]:
    """By its text, a node for each distinct step that may merge with a different one.

    Finished steps may not: it would save no tokens, and could hide an answer.
    """
    if settings.merge in ("none", "exact"):
        return {}
    steps = {node.step.text.strip(): node for node in brood if node.expandable}
    steps.pop("", None)  # an embedder may have no token for it
    return steps if len(steps) > 1 else {}


def _groups(
    brood: list[Node], cluster_of: Mapping[str, int], settings: TreeSettings
) -> Iterable[list[Node]]:
    if settings.merge == "none":
        return [[node] for node in brood]
    groups: dict[Hashable, list[Node]] = defaultdict(list)
    for node in brood:
        # Steps after different members of a merged parent count as steps from one state.
        label = cluster_of.get(node.step.text.strip()) if node.expandable else None
        groups[(node.step.tokens, node.expandable) if label is None else label].append(node)
    return groups.values()


def _cluster(
    steps: Mapping[str, Node], vectors: Mapping[Node, np.ndarray], settings: TreeSettings
) -> dict[str, int]:
    if not steps:
        return {}
    if settings.merge == "edit":
        from rapidfuzz.distance import Levenshtein
        from rapidfuzz.process import cdist

        distances = cdist([*steps], [*steps], scorer=Levenshtein.normalized_distance)
        labels = agglomerate(distances, settings.merge_distance)
    else:
        embeddings = np.stack([vectors[node] for node in steps.values()])
        if settings.merge == "kmeans":
            labels = k_means(embeddings, settings.merge_clusters)
        else:
            labels = agglomerate(1 - embeddings @ embeddings.T, settings.merge_distance)
    return dict(zip(steps, labels, strict=True))


def agglomerate(distances: np.ndarray, threshold: float) -> list[int]:
    """Cluster labels by average linkage, joining clusters no further apart than `threshold`."""
    from scipy.cluster.hierarchy import fcluster, linkage

    pairs = distances[np.triu_indices(len(distances), k=1)].clip(min=0)
    return list(fcluster(linkage(pairs, "average"), threshold, "distance"))


def k_means(embeddings: np.ndarray, k: int) -> list[int]:
    from scipy.cluster.vq import kmeans2

    distinct, of_each = np.unique(embeddings, axis=0, return_inverse=True)
    if len(distinct) <= k:
        return list(of_each.ravel())
    with warnings.catch_warnings(action="ignore"):  # an empty cluster is just one fewer state
        return list(kmeans2(embeddings, k, minit="++", seed=0)[1])


def _hyper_node(group: list[Node], settings: TreeSettings) -> Node:
    """Gives the group's best node its merged value, and its not yet normalised prior."""
    best, *rest = sorted(group, key=lambda node: -node.value)
    best.merged = rest
    best.value = MERGED_VALUE[settings.merge_value]([node.value for node in group])
    best.prior = sum({node.step.tokens: node.prior for node in group}.values())
    return best
