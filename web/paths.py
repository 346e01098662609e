"""Which paths are for inference, and what a client meant by one that is not there."""

from ..backend.protocols import PROTOCOLS
from ..backend.protocols.ollama import ROOT as OLLAMA_ROOT
from ..backend.wire.messages import Message

# Where other servers have these routes, and so where their clients look.
OTHER_PATHS = {"/v2/rerank": "rerank", "/tokenize": "tokenize", "/detokenize": "detokenize"}
PATHS = {protocol.path for protocol in PROTOCOLS.values()}
OLLAMA_ONLY = ("version", "tags", "ps", "show", "chat", "generate", "embed", "embeddings")


def is_inference(path: str) -> bool:
    """A key for inference opens it, and so may a page from one of `allowed_origins`."""
    return f"{path}/".startswith(("/v1/", f"{OLLAMA_ROOT}/")) or path in OTHER_PATHS


def is_page(path: str) -> bool:
    return not (is_inference(path) or path.startswith("/api/") or path == "/metrics")


def with_hint(problem: Message, path: str) -> Message:
    """For a client whose base URL has too much or too little."""
    if "/v1/v1/" in path:
        hint = Message("The client adds /v1 by itself: take it off the base URL.")
    elif f"/v1{path}" in PATHS:
        hint = Message("End the client's base URL with /v1.")
    elif path.removeprefix("/v1").removeprefix("/api/") in OLLAMA_ONLY:
        hint = Message("For Ollama's API, end the client's host with /ollama.")
    elif path.removeprefix(f"{OLLAMA_ROOT}/") in OLLAMA_ONLY:
        hint = Message("End the client's base URL with /ollama/api.")
    else:
        return problem
    return Message("{problem} {remedy}", problem=problem, remedy=hint)
