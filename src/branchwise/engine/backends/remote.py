"""The policy on OpenAI-compatible completions servers, which take tokens."""

from typing import Any

from branchwise.engine.backend import Site
from branchwise.engine.backends.chat import Chat


class Remote(Chat):
    takes_tokens = True
    served_scores = ("confidence", "self-certainty")

    @classmethod
    def load(cls, site: Site) -> Any:
        from branchwise.engine.policies.remote import RemotePolicy

        return RemotePolicy(site)
