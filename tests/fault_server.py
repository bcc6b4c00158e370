"""A chat completions server on loopback that misbehaves as it is told to."""

import json
import threading
import time
from collections.abc import Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer


@dataclass
class Response:
    body: object
    status: int = 200
    headers: Mapping = field(default_factory=dict)
    fault: str | None = None  # "hang", "drop" or "tear"


@dataclass
class Request:
    path: str
    headers: dict
    body: dict
    time: float


def says(content, finish_reason="stop", usage=(10, 3), **message):
    choice = {"message": {"role": "assistant", "content": content, **message}, "finish_reason": finish_reason}
    counts = usage and {"prompt_tokens": usage[0], "completion_tokens": usage[1]}
    return Response({"choices": [choice], "usage": counts})


def refuses(status, message="no", headers=None, code=None):
    return Response({"error": {"message": message, "code": code}}, status, headers or {})


class FaultServer(ThreadingHTTPServer):
    request_queue_size = 64

    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.url = f"http://127.0.0.1:{self.server_port}/v1"
        self.requests = []
        self.closing = threading.Event()
        self.script(says("fine"))

    def script(self, *responses):
        """Each in turn, and the last for ever. A function is called with the request's body."""
        self.responses = list(responses)


class _Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        server = self.server
        body = json.loads(self.rfile.read(int(self.headers["content-length"])))
        headers = {name.lower(): value for name, value in self.headers.items()}
        server.requests.append(Request(self.path, headers, body, time.monotonic()))
        response = server.responses.pop(0) if len(server.responses) > 1 else server.responses[0]
        if callable(response):
            response = response(body)
        if response.fault == "hang":
            server.closing.wait()
        if response.fault in ("hang", "drop"):
            return
        content = (response.body if isinstance(response.body, str) else json.dumps(response.body)).encode()
        with suppress(ConnectionError):
            self.send_response(response.status)
            for name, value in {"content-type": "application/json", **response.headers}.items():
                self.send_header(name, value)
            self.send_header("content-length", str(len(content)))
            self.end_headers()
            self.wfile.write(content[:10] if response.fault == "tear" else content)

    def log_message(self, *_):
        pass


@contextmanager
def fault_server():
    with FaultServer() as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield server
        finally:
            server.closing.set()
            server.shutdown()
