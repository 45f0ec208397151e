"""The policy behind an OpenAI-compatible chat route."""

from typing import Any, ClassVar

from branchwise.engine.backend import Backend, Site
from branchwise.engine.policies.options import ServerOptions


class Chat(Backend):
    Options = ServerOptions
    served_scores: ClassVar[tuple[str, ...]] = ("confidence",)

    @classmethod
    def load(cls, site: Site) -> Any:
        from branchwise.engine.policies.chat import ChatEndpoint

        return ChatEndpoint(site.name, site.options, site.codec.format.thinking)

    @classmethod
    def identity(cls, name: str, options: ServerOptions) -> Any:
        from branchwise.engine.policies.openai_client import Servers

        return Servers(name, options).identity()
