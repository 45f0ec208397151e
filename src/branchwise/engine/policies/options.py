"""The options of the back ends that are servers."""

from typing import Annotated, Any
from urllib.parse import urlsplit

from pydantic import Field, PositiveInt, field_validator

from branchwise.settings import Harmless, Settings


class ServerOptions(Settings):
    urls: Annotated[tuple[str, ...], Harmless] = ()
    """The servers of `remote` or `chat`, used in turn. Settings are stored, so a URL may hold no
    password or query."""
    served_as: str | None = None
    """The model's name on the server. Unset, it is the server's only model, or else the policy's
    name."""
    api_key_variable: Annotated[str | None, Harmless] = Field(None, pattern=r"^[A-Z_][A-Z\d_]*$")
    """The environment variable that holds the server's key. Unset, `OPENAI_API_KEY` goes to
    `https://api.openai.com`, and no key goes anywhere else."""
    timeout: Annotated[float, Harmless] = Field(120, gt=0)
    """The seconds of silence after which a request has failed."""
    retries: Annotated[int, Harmless] = Field(5, ge=0)
    """How often a failed request is tried again. Pauses double from 0.25 seconds or follow
    `Retry-After`, up to two minutes. Meeting a rate limit is no failure."""
    request_fields: dict[str, Any] = {}
    """Fields to put into every request, such as `{"service_tier": "flex"}`. A null removes one."""
    token_cap: Annotated[PositiveInt | None, Harmless] = None
    """The most tokens, of prompts and replies together, that one command or stage may use. It
    stops before a request that could pass the cap, and can be resumed."""

    @field_validator("urls", mode="before")
    @classmethod
    def _plain_urls(cls, value: Any) -> Any:
        urls = value.split(",") if isinstance(value, str) else value
        for url in map(urlsplit, map(str, urls if isinstance(urls, list | tuple) else ())):
            # Settings are stored with results, so they are no place for a secret.
            if url.scheme not in ("http", "https") or "@" in url.netloc or url.query:
                raise ValueError("expected http(s)://HOST/v1, without a password or a query")
        return urls
