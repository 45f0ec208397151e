"""The policy in this process. The engine loads it together with the verifiers that share it."""

from branchwise.engine.backend import Backend


class Torch(Backend):
    takes_tokens = loads_weights = has_states = True
