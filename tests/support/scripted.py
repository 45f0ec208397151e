"""A fake engine that answers from a script, so that a search can be followed on paper."""

import math
import random
from collections import defaultdict

import numpy as np

from branchwise.search.node import Step, Value
from branchwise.search.registry import load_method, search
from branchwise.search.requests import Embed, Sample, Score, TopTokens
from branchwise.search.settings import SearchSettings
from branchwise.search.tree import Answers, Tree


class Scripted:
    """Each step is one token, with a name. A name that ends in "." finishes the solution.

    `steps` lists what follows a step (the question is ""), likeliest first. A node's draws get
    them in turn, and greedy draws get the first. `priors` default to equal ones.
    """

    def __init__(self, steps, values, priors=None, spreads=None, vectors=None):
        self.steps, self.values = steps, values
        self.priors, self.spreads, self.vectors = priors or {}, spreads or {}, vectors or {}
        self.drawn = []  # (parent, step), in order
        self._turns = defaultdict(int)
        self._tokens = {}

    def run(self, method, seed=0, score_range=(0.0, 1.0), around=None, **settings):
        """`around` takes the search and its tree, and gives a search to run in its place."""
        settings = SearchSettings(method=method, **settings)
        answers = Answers(lambda node: node.step.text, str.__eq__)
        tree = Tree(Step((0,), ""), seed, settings, score_range, answers=answers)
        searching = search(tree, load_method(settings, score_range is not None))
        return tree, self.answer(around(searching, tree) if around else searching)

    def answer(self, generator):
        reply = None
        while True:
            try:
                request = generator.send(reply)
            except StopIteration as stop:
                return stop.value
            reply = None  # to a pause
            match request:
                case Sample(draws, until):
                    reply = [self._continue(draw, until) for draw in draws]
                case TopTokens(nodes, counts):
                    reply = [*map(self._top, nodes, counts)]
                case Score(nodes):
                    reply = [self.score(node) for node in nodes]
                case Embed(texts):
                    reply = [np.array(self.vectors[text]) for text in texts]

    def score(self, node):
        spread = self.spreads.get(node.step.text)
        return Value(self.values[node.step.text], None if spread is None else np.array(spread))

    def choose(self, name, draw, position):
        if draw.sampling.temperature == 0:
            return self.steps[name][0]
        turn = (draw.parent, name)
        self._turns[turn] += 1
        return self.steps[name][(self._turns[turn] - 1) % len(self.steps[name])]

    def _continue(self, draw, until):
        steps, name = [], draw.parent.step.text
        while len(steps) < (draw.max_tokens if until == "solution" else 1):
            steps.append(self._step(name, self.choose(name, draw, len(steps))))
            name = steps[-1].text
            if steps[-1].finished:
                break
        return steps

    def _top(self, node, count):
        names = [*dict.fromkeys(self.steps[node.step.text])][:count]
        return [self._step(node.step.text, name) for name in names]

    def _step(self, parent, name):
        self.drawn.append((parent, name))
        token = self._tokens.setdefault(name, len(self._tokens) + 1)
        return Step((token,), name, math.log(self.priors.get(name, 0.5)), True, name.endswith("."))


class Seeded(Scripted):
    """Draws at random, from each draw's own key, as the real engine does."""

    def choose(self, name, draw, position):
        if draw.sampling.temperature == 0:
            return self.steps[name][0]
        return random.Random(f"{draw.key} {position}").choice(self.steps[name])


def names(nodes):
    return [node.step.text for node in nodes]
