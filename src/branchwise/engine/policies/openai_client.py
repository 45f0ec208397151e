"""OpenAI-compatible servers: requests dealt out in turn, and tried again."""

import email.utils
import functools
import itertools
import json
import os
import re
import time
from collections.abc import Callable, Generator, Iterator, Mapping
from contextlib import closing, contextmanager, suppress
from typing import Any, NamedTuple, TypeVar
from urllib.parse import urlsplit

from branchwise.engine.policies.allowance import Bill, allowance_for
from branchwise.engine.policies.options import ServerOptions
from branchwise.engine.policies.pacing import LONGEST_ASKED_PAUSE, Pacer
from branchwise.engine.policy import Pick
from branchwise.errors import ServerError, needs_extra

with needs_extra("remote", "a server as the policy"):
    import httpx2
    import openai

T = TypeVar("T")
FIRST_PAUSE_SECONDS = 0.25
NATURAL_ENDS = ("stop", "eos", "eos_token", "end_turn", "stop_sequence")
# These leave a solution unfinished.
OTHER_ENDS = (
    "length",
    "max_tokens",
    "model_length",
    "content_filter",
    "tool_calls",
    "function_call",
    "repetition",
    "refusal",
)
OPENAI = ("https", "api.openai.com")
MOST_QUOTED = 300  # characters of a server's error
PASSING_STATUSES = (408, 409)  # and all from 500 up
RATE_LIMITED = 429
NO_CREDIT = "insufficient_quota"  # OpenAI's code for it, with that status too
# How llama.cpp, by its version, gives up on a completion that is not valid UTF-8.
STRAY_BYTE = re.compile("Failed to parse input at pos|output that does not match the expected")


class Aborted(Exception):
    """With the `finish_reason` that the server gave."""


class Garbled(Exception):
    """A reply is JSON, but of another shape."""


FAILURES = (
    *(openai.APIError, httpx2.TransportError, EOFError),
    *(json.JSONDecodeError, UnicodeDecodeError, Garbled, Aborted),
)


class Chunk(NamedTuple):
    """Part of a completion. Servers differ in which of these they give."""

    text: str
    tokens: list[int] | None
    logprobs: list[float] | None
    top: list[Pick]  # the likeliest tokens at its first position
    finish: str | None


class Servers:
    def __init__(self, name: str, settings: ServerOptions) -> None:
        self._retries, self._urls = settings.retries, settings.urls
        variables = [settings.api_key_variable or _usual_key(url) for url in settings.urls]
        keys = [os.environ.get(name) if name else None for name in variables]
        self._keys = {*filter(None, keys)}
        self._clients = [
            _client(*pair, settings.timeout) for pair in zip(settings.urls, keys, strict=True)
        ]
        self._pacers, self._turns = [Pacer() for _ in self._clients], itertools.count()
        self._fields, self.is_paid = settings.request_fields, bool(self._keys)
        self.allowance = allowance_for(settings.urls, settings.token_cap)
        self.model = settings.served_as or (self.listed[0]["id"] if len(self.listed) == 1 else name)

    @property
    def _entry(self) -> dict[str, Any]:
        return next((one for one in self.listed if one["id"] == self.model), {})

    @property
    def context(self) -> int | None:
        """As vLLM and SGLang list it. An adapter has that of its base."""
        names = self.model, self._entry.get("parent")
        lengths = (one.get("max_model_len") for one in self.listed if one["id"] in names)
        return next((length for length in lengths if isinstance(length, int)), None)

    def body(self, fields: dict[str, Any]) -> dict[str, Any]:
        """Of a streamed request, with the user's own changes."""
        whole = {"model": self.model, "stream": True} | fields | self._fields
        return {name: value for name, value in whole.items() if value is not None}

    def stream(
        self,
        read: Callable[[Iterator[Chunk]], T],
        prompt: list[int],
        cancelled: Callable[[], bool] = bool,
        **parameters: Any,
    ) -> T:
        """What `read` makes of a completion. When it returns, the server is told to stop."""
        # These are no part of OpenAI's API, but llama.cpp, vLLM and SGLang take or ignore them.
        extras = {"top_k": parameters.get("top_k") or -1, "min_p": 0}
        extras["repetition_penalty"] = 1  # or vLLM applies the model's own default
        extras |= {"return_token_ids": True, "return_tokens_as_token_ids": True}
        body = self.body({"prompt": prompt} | parameters | extras)

        def attempt(client: Any) -> T:
            with (
                self.allowance.spending(len(prompt) + parameters["max_tokens"]) as bill,
                closing(_completion(client, body, bill)) as chunks,
            ):
                return read(chunks)

        return self.call(attempt, cancelled)

    def call(self, attempt: Callable[[Any], T], cancelled: Callable[[], bool] = bool) -> T:
        failures = 0
        for turn in itertools.count(next(self._turns)):
            at = turn % len(self._clients)
            client, pacer = self._clients[at], self._pacers[at]
            if (start := pacer.wait(cancelled)) is None:
                raise ServerError("the request was cancelled")
            try:
                found = attempt(client)
            except FAILURES as error:
                why, status, asked = self._trouble(error)
                said = f"the server at {client.base_url} {why}"
                if status == RATE_LIMITED and getattr(error, "code", None) != NO_CREDIT:
                    if pacer.refused(start, asked):
                        continue
                    failures = self._retries
                elif status and status < 500 and status not in PASSING_STATUSES:
                    raise ServerError(said, status) from None
            else:
                pacer.accepted()
                return found
            if failures == self._retries or cancelled():
                break
            if failures + 1 >= len(self._clients):  # until then, there is another one to try
                time.sleep(min(asked or FIRST_PAUSE_SECONDS * 2**failures, LONGEST_ASKED_PAUSE))
            failures += 1
        raise ServerError(f"{said}; run again to resume")

    def _trouble(self, error: Exception) -> tuple[str, int | None, float | None]:
        """What went wrong, with any status, and any pause that the server asked for."""
        if isinstance(error, json.JSONDecodeError | UnicodeDecodeError | Garbled):
            return "sent something that is not the JSON of OpenAI's API", None, None
        if isinstance(error, Aborted):
            return f"gave up on a completion (finish_reason: {error!s:.40})", None, None
        if isinstance(error, openai.APITimeoutError | httpx2.TimeoutException):
            return "timed out", None, None
        words = self._words_of(error)
        if isinstance(error, openai.APIStatusError):
            status, asked = error.status_code, _asked_pause(error.response.headers)
            return f"answered with status {status}{words}", status, asked
        # vLLM answers 200, and then sends its refusal as the first event.
        if re.fullmatch(r"4\d\d", code := str(getattr(error, "code", ""))):
            return f"answered with status {code}{words}", int(code), None
        return f"is unreachable, or broke off{words}", None, None

    def _words_of(self, error: Exception) -> str:
        """What the server said, without anything that is or looks like a key."""
        body = getattr(error, "body", None)
        if isinstance(body, list) and body and isinstance(body[0], dict):  # as Gemini's is
            body = body[0].get("error")
        if isinstance(body, dict):
            body = body.get("message") or body.get("error") or body.get("detail")
        words = " ".join(str(body or "").split())
        for key in self._keys:
            words = words.replace(key, "[key]")
        words = re.sub(r"\bsk-[\w*.-]+|\S*\*{4}\S*", "[key]", words[: 2 * MOST_QUOTED])
        return f" ({words[:MOST_QUOTED]})" if words else ""

    @functools.cached_property
    def listed(self) -> list[dict[str, Any]]:
        """The models that the server names."""
        try:
            return self.call(_models)
        except ServerError as error:
            if error.status not in (400, 401, 403, 404, 405):  # of a host without that route
                raise
            return []

    def identity(self) -> Any:
        """The model as the server lists it. Where it lists none, only the addresses can tell."""
        if not (entry := self._entry):
            return [self.model, *self._urls]
        # Ollama dates a model by its last change, and others by the time of the request.
        lasting = (
            "id",
            "root",
            "meta",
            *(["created"] if entry.get("owned_by") == "library" else []),
        )
        return {key: entry[key] for key in lasting if key in entry}


def _models(client: Any) -> list[dict[str, Any]]:
    reply = client.get("/models", cast_to=object)
    models = reply.get("data") or [] if isinstance(reply, dict) else reply
    if not (isinstance(models, list) and all(isinstance(m, dict) and "id" in m for m in models)):
        raise Garbled
    return models


def _usual_key(url: str) -> str | None:
    address = urlsplit(url)
    return "OPENAI_API_KEY" if (address.scheme, address.hostname) == OPENAI else None


def _client(url: str, key: str | None, timeout: float) -> Any:
    """The library would send OpenAI's other credentials from the environment to any host."""
    withheld: dict[str, Any] = (
        {} if _usual_key(url) else dict.fromkeys(_account_headers(), openai.omit)
    )
    own: dict[str, Any] = {"Authorization": f"Bearer {key or 'none'}"}
    return openai.OpenAI(
        base_url=url,
        api_key=key or "none",
        timeout=timeout,
        max_retries=0,
        default_headers=withheld | own,
    )


def _account_headers() -> list[str]:
    custom = os.environ.get("OPENAI_CUSTOM_HEADERS", "").splitlines()
    return [
        "OpenAI-Organization",
        "OpenAI-Project",
        *(one.partition(":")[0].strip() for one in custom),
    ]


def check_finish(reason: str | None) -> None:
    """A completion that the server gave up is its failure, and not the model's."""
    if reason and reason not in (*NATURAL_ENDS, *OTHER_ENDS):
        raise Aborted(reason)


def _asked_pause(headers: Mapping[str, str]) -> float | None:
    """In seconds. Retry-After holds either those or a date."""
    with suppress(KeyError, ValueError):
        return max(0.0, float(headers["retry-after-ms"]) / 1000)
    if (retry_after := headers.get("retry-after")) is None:
        return None
    try:
        return max(0.0, float(retry_after))
    except ValueError:
        date = email.utils.parsedate_tz(retry_after)
        return date and max(0.0, email.utils.mktime_tz(date) - time.time())


@contextmanager
def events_of(client: Any, route: str, body: dict[str, Any]) -> Iterator[Iterator[dict[str, Any]]]:
    """As plain dictionaries: the client's own types are OpenAI's, which servers depart from."""

    def checked(event: Any) -> dict[str, Any]:
        choices = event.get("choices") or [] if isinstance(event, dict) else None
        if not (isinstance(choices, list) and all(isinstance(one, dict) for one in choices)):
            raise Garbled
        return dict(event)

    options = {"stream": True, "cast_to": object, "stream_cls": openai.Stream[object]}
    with client.post(route, body=body, **options) as events:
        yield map(checked, events)


def _completion(client: Any, body: dict[str, Any], bill: Bill) -> Generator[Chunk, None, None]:
    try:
        with events_of(client, "/completions", body) as events:
            bill.tokens = len(body["prompt"])
            for choice in (choice for event in events for choice in event.get("choices") or ()):
                chunk = _chunk(choice)
                bill.tokens += len(chunk.tokens or ()) or 1
                yield chunk
                if chunk.finish:
                    return
        raise EOFError
    except openai.APIError as error:
        if not STRAY_BYTE.search(error.message):
            raise
        # A retry has the same seed and would draw the same byte, so the completion is cut here.
        yield Chunk("\N{REPLACEMENT CHARACTER}", None, None, [], "length")


def _chunk(choice: dict[str, Any]) -> Chunk:
    text, finish = choice.get("text") or "", choice.get("finish_reason")
    check_finish(finish)
    given = choice.get("logprobs") or {}
    if entries := given.get("content"):  # llama.cpp answers in the style of the chat route
        top = [(one["id"], one["logprob"]) for one in entries[0]["top_logprobs"]]
        return Chunk(text, [e["id"] for e in entries], [e["logprob"] for e in entries], top, finish)
    named = (given.get("top_logprobs") or [{}])[0].items()
    top = [(int(name[9:]), logprob) for name, logprob in named if name.startswith("token_id:")]
    return Chunk(text, choice.get("token_ids"), given.get("token_logprobs"), top, finish)
