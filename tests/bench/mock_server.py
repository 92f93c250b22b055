"""An OpenAI-compatible server for which a word is a token, and which keeps what it was sent."""

import json
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

TRIAL = 1  # requests that the benchmark sends before it starts


class MockServer(ThreadingHTTPServer):
    request_queue_size = 64

    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.key = None
        self.faults = {}  # by the number of the request, counted after the trial
        self.gate = None  # a barrier at which requests wait for each other
        self.received = []
        self.open = self.most_open = 0
        self.lock = threading.Lock()

    @property
    def bodies(self):
        return self.received[TRIAL:]


class _Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        if self._admit("/v1/models"):
            self._start(200, json.dumps({"data": [{"id": "mock"}]}))

    def do_POST(self):
        server = self.server
        body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        if not self._admit("/v1/completions", "/v1/chat/completions"):
            return
        with server.lock:
            number = len(server.received) - TRIAL
            server.received.append(body)
            server.open += 1
            server.most_open = max(server.most_open, server.open)
        if server.gate and number >= 0:
            server.gate.wait(60)
        with server.lock:
            server.open -= 1
        fault = server.faults.get(number)
        if fault == "refuse":
            self._start(429, "busy \x1b[31m")
        else:
            events = "".join(f": ping\r\ndata: {event}\r\n\r\n" for event in _events(body, fault))
            self._start(200, events, "text/event-stream")

    def _admit(self, *paths):
        if self.server.key and self.headers["Authorization"] != f"Bearer {self.server.key}":
            return self._start(401, "no key")
        return self.path in paths or self._start(404, "no such path")

    def _start(self, status, text, kind="application/json"):
        self.send_response(status)
        self.send_header("Content-Type", kind)
        self.end_headers()
        self.wfile.write(text.encode())

    def log_message(self, *_):
        pass


def _events(body, fault):
    """Two tokens an event, so that counting events would be wrong."""
    chat, count = "messages" in body, body["max_tokens"]
    prompt = " ".join(m["content"] for m in body["messages"]) if chat else body["prompt"]
    if chat:
        yield json.dumps({"choices": [{"delta": {"role": "assistant"}}]})
    for start in range(0, count, 2):
        text = " reply" * min(2, count - start)
        yield json.dumps({"choices": [{"delta": {"content": text}} if chat else {"text": text}]})
    if fault:
        yield from {"cut": [], "error": ['{"error": {"message": "oops"}}'], "junk": ["[1"]}[fault]
        return
    yield json.dumps({"choices": [{"finish_reason": "length"}]})
    usage = {"prompt_tokens": len(prompt.split()), "completion_tokens": count}
    yield json.dumps({"choices": [], "usage": usage})
    yield "[DONE]"


@contextmanager
def running_mock():
    with MockServer() as server:
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        try:
            yield server
        finally:
            server.shutdown()
