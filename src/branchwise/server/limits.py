"""What one request may take. Each is a flag of `branchwise serve`."""

from typing import NamedTuple


class Limits(NamedTuple):
    budget: int = 20_000  # sampled tokens a search
    queue: int = 256  # requests that wait for a place in the batch
    request_bytes: int = 1 << 18
    seconds: float = 600.0  # from a request's arrival to its answer
    rows: int = 128  # sequences that it has in the engine at once
    stall: float = 120.0  # seconds that one turn of a healthy engine may take
