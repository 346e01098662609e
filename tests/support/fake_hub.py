"""A Hugging Face Hub with a search, gated repositories and a download that stalls.

Its answers have the fields that `huggingface_hub.ModelInfo` reads.
"""

import contextlib
import hashlib
import http.server
import json
import threading
from dataclasses import dataclass, field
from urllib.parse import parse_qs, urlsplit


@dataclass
class Repository:
    # Each file's content. A number is a file of that size, which is listed and cannot be fetched.
    files: dict
    parameters: dict | None = None
    downloads: int = 0
    tags: list = field(default_factory=list)
    # It is listed, and its files are refused.
    gated: bool = False
    # A search finds it, and asking for it meets the rate limit.
    throttled: bool = False


def files_of(folder):
    paths = [path for path in folder.rglob("*") if path.is_file()]
    return {path.relative_to(folder).as_posix(): path.read_bytes() for path in paths}


def _describe(name, data):
    if isinstance(data, int):
        return {"rfilename": name, "size": data}
    if name.endswith(".json"):
        blob = hashlib.sha1(b"blob %d\0" % len(data) + data).hexdigest()
        return {"rfilename": name, "size": len(data), "blobId": blob}
    lfs = {"size": len(data), "sha256": hashlib.sha256(data).hexdigest(), "pointerSize": 1}
    return {"rfilename": name, "size": len(data), "lfs": lfs}


def _info(model_id, repository, with_sizes):
    siblings = [{"rfilename": name} for name in repository.files]
    if with_sizes:
        siblings = [_describe(name, data) for name, data in repository.files.items()]
    info = {"id": model_id, "sha": "a" * 40, "siblings": siblings, "tags": repository.tags}
    info |= {"downloads": repository.downloads, "gated": repository.gated and "manual"}
    if repository.parameters:
        info["safetensors"] = {"parameters": repository.parameters, "total": 1}
    return info


def _search(repositories, query):
    words, tags = query["search"][0].lower().split(), set(query.get("filter", []))
    found = [
        _info(model_id, repository, with_sizes=False)
        for model_id, repository in repositories.items()
        if all(word in model_id.lower() for word in words) and tags <= set(repository.tags)
    ]
    return sorted(found, key=lambda info: -info["downloads"])[: int(query["limit"][0])]


@contextlib.contextmanager
def serving(files=None, parameters=None, others=None):
    """`org/good` has the files. A file stalls after 11 MB, until `hub.flowing` is set."""
    repositories = {"org/good": Repository(files or {}, parameters)} | (others or {})

    class Handler(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            address = urlsplit(self.path)
            if address.path == "/api/models":
                return self.answer_json(_search(repositories, parse_qs(address.query)))
            model_id = "/".join(address.path.removeprefix("/api/models").split("/")[1:3])
            repository, is_listing = repositories.get(model_id), self.path.startswith("/api/")
            if model_id == "org/gated" or (repository and repository.gated and not is_listing):
                return self.answer(403, b"{}", {"x-error-code": "GatedRepo"})
            if repository is None:
                return self.answer(404, b"{}", {"x-error-code": "RepoNotFound"})
            if repository.throttled:
                return self.answer(429, b"{}")
            if is_listing:
                return self.answer_json(_info(model_id, repository, with_sizes=True))
            name = self.path.partition("/resolve/")[2].partition("/")[2]
            start, _, last = self.headers.get("range", "bytes=0-")[6:].partition("-")
            hub.fetched.append((name, int(start)))
            data = repository.files[name]
            wanted = data[int(start) : int(last or len(data)) + 1]
            self.answer(206 if "range" in self.headers else 200, wanted)

        def answer_json(self, document):
            self.answer(200, json.dumps(document).encode())

        def answer(self, status, data, headers=None):
            self.send_response(status)
            for name, value in {"content-length": len(data), **(headers or {})}.items():
                self.send_header(name, value)
            self.end_headers()
            with contextlib.suppress(OSError):
                self.wfile.write(data[:11_000_000])
                if len(data) > 11_000_000 and hub.flowing.wait(60):
                    self.wfile.write(data[11_000_000:])

    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Handler) as hub:
        hub.url = f"http://127.0.0.1:{hub.server_port}"
        hub.fetched = []
        hub.flowing = threading.Event()
        threading.Thread(target=hub.serve_forever, daemon=True).start()
        yield hub
        hub.flowing.set()
        hub.shutdown()
