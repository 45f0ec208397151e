"""A real HTTP server on loopback, which answers with a function of the test's."""

import json
import threading
from contextlib import contextmanager, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer


@contextmanager
def serving(answer, heard=None):
    """Yields the URL. `answer(path, body)` returns a status, the bytes to send, and any headers.

    The list `heard` gets the headers of each request.
    """

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            if heard is not None:
                heard.append(str(self.headers))
            status, body, *headers = answer(
                self.path, self.rfile.read(int(self.headers["content-length"] or 0))
            )
            self.send_response(status)
            self.send_header("content-type", "application/json")
            for header in headers:
                self.send_header(*header)
            self.end_headers()
            with suppress(ConnectionError):
                self.wfile.write(body)

        do_POST = do_GET

        def log_message(self, *_):
            pass

    class Server(ThreadingHTTPServer):
        request_queue_size = 128  # or a burst of connections waits for TCP to try again

    with Server(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}"
        finally:
            server.shutdown()


def stream_of(choices, **last):
    """An event for each choice, and then any `last` one, such as the usage."""
    events = [{"choices": [one]} for one in choices] + [{"choices": []} | last] * bool(last)
    return "".join(f"data: {json.dumps(event)}\n\n" for event in events).encode()
