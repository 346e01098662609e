"""A server for the console to attach, which a test changes while it runs.

It answers as llama-server does, unless `routes` says otherwise. As a program, `other_server.py MB`
prints its address, and holds that much memory in a child.

A request's last message chooses the reply: "loop", "call", "hold" (until `release` is set), "cut",
"quote" (an error in the stream, with the key in it), or "status N" (that error, with `refusal`).
"""

import contextlib
import http.server
import json
import subprocess
import sys
import threading

HOLDER = "import sys; held = b'x' * int(sys.argv[1]) * 10**6; print(flush=True); sys.stdin.read()"


class OtherServer:
    def __init__(self, *models, key=None):
        self.models = list(models or ["small"])
        self.key = key
        self.version = "b1-aaaa"
        self.context = 4096
        # Further answers to GET, by path: a document, or a status.
        self.routes = {}
        self.refusal = {"error": {"message": "no"}}
        self.redirect = None
        # Of each request: its method, path, headers and body.
        self.seen = []
        self.release = threading.Event()
        # While this is clear, it takes connections and answers no GET.
        self.awake = threading.Event()
        self.awake.set()
        self.port = 0
        self.start()

    @property
    def url(self):
        return f"http://127.0.0.1:{self.port}"

    @property
    def posts(self):
        return [request for request in self.seen if request["method"] == "POST"]

    def start(self):
        self._http = _Http(("127.0.0.1", self.port), _Handler)
        self._http.owner = self
        self.port = self._http.server_address[1]
        threading.Thread(target=self._http.serve_forever, args=[0.01], daemon=True).start()

    def stop(self):
        self.release.set()
        self.awake.set()
        self._http.shutdown()
        self._http.server_close()

    def answer_to(self, path):
        if path in self.routes:
            return self.routes[path]
        if path == "/v1/models":
            return {"data": [{"id": name, "owned_by": "llamacpp"} for name in self.models]}
        if path == "/props":
            settings = {"n_ctx": self.context}
            return {"build_info": self.version, "default_generation_settings": settings}
        return 404


class _Http(http.server.ThreadingHTTPServer):
    request_queue_size = 128


class _Handler(http.server.BaseHTTPRequestHandler):
    def handle(self):
        with contextlib.suppress(ConnectionError):  # the console has left
            super().handle()

    def log_message(self, *arguments):
        pass

    def _is_let_in(self, body=None):
        owner = self.server.owner
        headers = {name.lower(): value for name, value in self.headers.items()}
        owner.seen.append(
            {"method": self.command, "path": self.path, "headers": headers, "body": body}
        )
        given = headers.get("authorization")
        if owner.redirect:
            self._send(307, {}, location=owner.redirect + self.path)
        elif owner.key and given != f"Bearer {owner.key}" and self.path != "/v1/models":
            self._send(401, {"error": {"message": f"Invalid key: {given}"}})
        else:
            return True
        return False

    def _send(self, status, document, **headers):
        self.send_response(status)
        for name, value in headers.items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(json.dumps(document).encode())

    def do_GET(self):
        owner = self.server.owner
        if self._is_let_in():
            owner.awake.wait()
            answer = owner.answer_to(self.path)
            if isinstance(answer, int):
                self._send(answer, {})
            else:
                self._send(200, answer)

    def do_POST(self):
        owner = self.server.owner
        body = json.loads(self.rfile.read(int(self.headers["content-length"])) or "{}")
        if not self._is_let_in(body):
            return
        if self.path.endswith("/v1/embeddings"):
            self._send(200, {"data": [{"index": 0, "embedding": [0.6, 0.8]}]})
            return
        if self.path.endswith("/v1/completions"):
            self._complete(body["prompt"])
            return
        said = str(body["messages"][-1]["content"])
        if said.startswith("status "):
            self._send(int(said.split()[1]), owner.refusal)
            return
        if said == "hold":
            owner.release.wait()
        self.send_response(200)
        self.end_headers()
        self._stream(said)

    def _complete(self, prompt):
        self.send_response(200)
        self.end_headers()
        scores = {"tokens": ["up"], "token_logprobs": [-2], "top_logprobs": [{"on": -1}]}
        logprobs = None if prompt == "unscored" else scores
        self._event({"choices": [{"text": "up", "logprobs": logprobs, "finish_reason": "stop"}]})

    def _stream(self, said):
        if said == "quote":
            self._event({"error": {"message": f"Failed for {self.headers['authorization']}"}})
            return
        words = ["round and round we go, "] * 40 if said == "loop" else ["All ", "is ", "well."]
        for word in words:
            self._event({"choices": [{"delta": {"content": word}}]})
        if said == "call":
            call = {"index": 0, "id": "c1", "function": {"name": "read", "arguments": '{"n": 1}'}}
            self._event({"choices": [{"delta": {"tool_calls": [call]}}]})
        if said != "cut":
            ending = {"choices": [{"delta": {}, "finish_reason": "stop"}]}
            usage = {"prompt_tokens": 10, "completion_tokens": len(words)}
            self._event(ending | {"usage": usage, "timings": {"cache_n": 4}})

    def _event(self, data):
        self.wfile.write(f"data: {json.dumps(data)}\n\n".encode())


if __name__ == "__main__":
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    child = subprocess.Popen([sys.executable, "-S", "-c", HOLDER, sys.argv[1]], **pipes)
    child.stdout.readline()
    print(OtherServer().url, flush=True)
    sys.stdin.read()
