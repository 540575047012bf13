"""An OpenAI-compatible server that fails as a test tells it to."""

import json
import threading
import time
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer


def answer(content="We think. <answer>yes</answer>", finish="stop", **message):
    choice = {"message": {"content": content, **message}, "finish_reason": finish}
    return 200, {"choices": [choice], "usage": {"prompt_tokens": 7, "completion_tokens": 3}}, {}


def refusal(status, message="no", **headers):
    return status, {"error": {"message": message}}, {name.replace("_", "-"): value for name, value in headers.items()}


def _streamed(reply):
    [choice] = reply["choices"]
    events = [{"choices": [{"delta": choice["message"]}]}, {"choices": [{"finish_reason": choice["finish_reason"]}]}]
    events.append({"choices": [], "usage": reply.get("usage")})
    return (": waiting\n\n" + "".join(f"data: {json.dumps(event)}\n\n" for event in events) + "data: [DONE]").encode()


class _Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        server, body = self.server, json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        with server.lock:
            server.asked.append((time.monotonic(), self.headers["Authorization"], body))
            server.flying += 1
            server.most = max(server.most, server.flying)
        reply = server.reply(body) if self.path == "/v1/chat/completions" else refusal(404)
        with server.lock:
            server.flying -= 1
        if reply:  # or else the connection drops
            status, content, headers = reply
            if body.get("stream") and isinstance(content, dict) and content.get("choices"):
                content = _streamed(content)
            data = content if isinstance(content, bytes) else json.dumps(content).encode()
            self.send_response(status)
            for name, value in {"Content-Length": len(data), **headers}.items():
                self.send_header(name, value)
            self.end_headers()
            self.wfile.write(data)

    def log_message(self, *_):
        pass


class _Server(ThreadingHTTPServer):
    request_queue_size = 256


@contextmanager
def serving(reply=lambda body: answer(), address="127.0.0.1"):
    with _Server((address, 0), _Handler) as server:
        server.reply, server.asked, server.flying, server.most, server.lock = reply, [], 0, 0, threading.Lock()
        server.url = f"http://{address}:{server.server_port}/v1"
        threading.Thread(target=server.serve_forever, args=(0.02,), daemon=True).start()
        yield server
        server.shutdown()
