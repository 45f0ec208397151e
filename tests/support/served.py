"""The server on a thread of the test's own process, where its insides can be watched."""

import json
import threading
import time
from contextlib import contextmanager

import openai
import uvicorn
from commands import until
from llamacpp import free_port

from branchwise.server.app import create_app
from branchwise.server.catalogue import Catalogue
from branchwise.server.limits import Limits
from branchwise.server.rotation import Rotation
from branchwise.server.service import Service
from branchwise.server.sharing import Client


@contextmanager
def served(solver, log=None, **limits):
    """Yields OpenAI's client, and the service behind it."""

    def defaults(method):
        return solver.settings.model_copy(update={"method": method})

    service, port = (
        Service(Catalogue({"branchwise": solver}, defaults), Limits(**limits), log=log),
        free_port(),
    )
    server = uvicorn.Server(
        uvicorn.Config(create_app(Rotation(service), None), port=port, log_level="error")
    )
    thread = threading.Thread(target=server.run, daemon=True)
    thread.start()
    until(lambda: server.started)
    try:
        with openai.OpenAI(
            base_url=f"http://127.0.0.1:{port}/v1", api_key="-", max_retries=0
        ) as client:
            yield client, service
    finally:
        server.should_exit = True
        thread.join()


def raw_request(body, key="-"):
    text = json.dumps(body)
    head = f"POST /v1/completions HTTP/1.1\r\nhost: localhost\r\nauthorization: Bearer {key}\r\n"
    head += f"content-type: application/json\r\ncontent-length: {len(text)}\r\n\r\n"
    return (head + text).encode()


def client_of(search, tree, rows=128):
    client = Client(time.monotonic() + 600, rows)
    client.add(search, tree)
    return client
