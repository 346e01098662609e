"""A Hugging Face Hub with one model, for a gated repository and a download that stalls."""

import contextlib
import hashlib
import http.server
import json
import threading


@contextlib.contextmanager
def serving(files, parameters=None):
    """`org/good` has the files. Its weights stall after 11 MB, until `hub.flowing` is set."""

    class Handler(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            if "/org/gated" in self.path:
                return self.answer(403, b"{}", {"x-error-code": "GatedRepo"})
            if "/org/good" not in self.path:
                return self.answer(404, b"{}", {"x-error-code": "RepoNotFound"})
            if self.path.startswith("/api/"):
                listing = {
                    "id": "org/good",
                    "sha": "a" * 40,
                    "siblings": list(map(describe, files)),
                }
                if parameters:
                    listing["safetensors"] = {"parameters": parameters, "total": 1}
                return self.answer(200, json.dumps(listing).encode())
            name = self.path.partition("/resolve/")[2].partition("/")[2]
            start, _, last = self.headers.get("range", "bytes=0-")[6:].partition("-")
            hub.fetched.append((name, int(start)))
            wanted = files[name][int(start) : int(last or len(files[name])) + 1]
            self.answer(206 if "range" in self.headers else 200, wanted)

        def answer(self, status, data, headers=None):
            self.send_response(status)
            for name, value in {"content-length": len(data), **(headers or {})}.items():
                self.send_header(name, value)
            self.end_headers()
            with contextlib.suppress(OSError):
                self.wfile.write(data[:11_000_000])
                if len(data) > 11_000_000 and hub.flowing.wait(60):
                    self.wfile.write(data[11_000_000:])

    def describe(name):
        size = len(files[name])
        if name.endswith(".json"):
            blob = hashlib.sha1(b"blob %d\0" % size + files[name]).hexdigest()
            return {"rfilename": name, "size": size, "blobId": blob}
        lfs = {"size": size, "sha256": hashlib.sha256(files[name]).hexdigest(), "pointerSize": 1}
        return {"rfilename": name, "size": size, "lfs": lfs}

    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Handler) as hub:
        hub.url, hub.fetched, hub.flowing = (
            f"http://127.0.0.1:{hub.server_port}",
            [],
            threading.Event(),
        )
        threading.Thread(target=hub.serve_forever, daemon=True).start()
        yield hub
        hub.flowing.set()
        hub.shutdown()
