"""One choice of a request, on its way through the tiers of its solver."""

from dataclasses import dataclass, field
from typing import NamedTuple

from branchwise.engine.scheduler import Job
from branchwise.search.node import Node, Step
from branchwise.search.tree import Tree
from branchwise.server.sharing import Client
from branchwise.solver.escalation import Ascent
from branchwise.solver.judging import Done
from branchwise.solver.results import Result
from branchwise.solver.solver import Solver


class Begun(NamedTuple):
    """A search that has been given to a worker."""

    solver: Solver
    tree: Tree
    job: Job[list[Node]]
    client: Client


@dataclass
class Asked:
    """What becomes one choice of the answer: a prompt with a seed, and its search in each tier."""

    solver: Solver
    ascent: Ascent
    roots: list[Step]  # as each tier poses it
    searches: list[Begun] = field(default_factory=list)

    @property
    def sampled(self) -> int:
        return sum(one.tree.sampled - one.tree.reused for one in self.searches)

    def begin(self, client: Client, most_tokens: int) -> None:
        """Its next search. All its tiers together keep to the request's budget."""
        part = self.solver.parts[level := len(self.searches)]
        if level:
            part = part.variant(budget=min(part.settings.budget or 1, most_tokens - self.sampled))
        tree = part.tree(self.roots[level])
        handed = self.ascent.handed[part.models] if self.solver.tiers else None
        self.searches.append(Begun(part, tree, client.add(part.search(tree, handed), tree), client))

    def judge(self) -> None:
        """Its last search, which may have been cut."""
        part, tree, job, client = self.searches[-1]
        if (solutions := client.outputs.get(job)) is None:
            solutions = [n for n in tree.nodes if n.finished and (n.score or not tree.has_verifier)]
        forwarded = job.policy_meter.tokens, job.verifier_meter.tokens
        result = part.result(Done(0, self.ascent.problem, tree, solutions, forwarded))
        self.ascent.results[[*self.solver.tiers, ""][len(self.searches) - 1]] = result

    def outcome(self) -> tuple[Result, Begun]:
        """With the search that it is from."""
        if not self.solver.tiers:
            return self.ascent.results[""], self.searches[0]
        result = self.ascent.result(self.solver.settings.least_confidence)
        return result, self.searches[[*self.solver.tiers].index(str(result.tier))]
