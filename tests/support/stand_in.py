"""A small OpenAI-like server whose every answer the test decides."""

import contextlib
import json
import socket
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer


class _Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        pages = {"/v1/models": {"data": [{"id": "stand-in"}]}, **self.server.pages}
        self._send(*((200, pages[self.path]) if self.path in pages else (404, b"<h1>No</h1>")))

    def do_POST(self):
        body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        self.server.bodies.append(body)
        self.server.keys.add(self.headers["Authorization"])
        if answer := self.server.answer(body):
            self._send(*answer)

    def _send(self, status, content):
        if isinstance(content, dict):
            content = json.dumps(content, indent=1).encode()
        with contextlib.suppress(ConnectionError):
            self.send_response(status)
            self.end_headers()
            for part in [content] if isinstance(content, bytes) else content:
                self.wfile.write(part)

    def log_message(self, *_):
        pass


class _Server(ThreadingHTTPServer):
    request_queue_size = 1024


@contextlib.contextmanager
def stand_in(answer=None, pages=()):
    """`answer(body)` gives (status, JSON or bytes or parts of a stream), or None to hang up."""
    with _Server(("127.0.0.1", 0), _Handler) as server:
        server.answer, server.pages, server.bodies, server.keys = answer, dict(pages), [], set()
        server.url = f"http://127.0.0.1:{server.server_port}"
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        try:
            yield server
        finally:
            server.shutdown()


def event(**fields):
    return b"data: " + json.dumps(fields).encode() + b"\r\n\r\n"


@contextlib.contextmanager
def nobody_listening():
    """The URL of a port that is ours, and refuses connections."""
    with socket.socket() as held:
        held.bind(("127.0.0.1", 0))
        yield f"http://127.0.0.1:{held.getsockname()[1]}"
