"""Who may talk to the console: the checks of Host, Origin and key."""

import hashlib
import ipaddress
import secrets
from urllib.parse import quote

from starlette.datastructures import MutableHeaders
from starlette.middleware import Middleware
from starlette.middleware.cors import CORSMiddleware
from starlette.requests import Request
from starlette.responses import RedirectResponse, Response
from starlette.types import ASGIApp, Receive, Scope, Send
from starlette.types import Message as AsgiEvent

from ..backend.errors import ConsoleError, Forbidden, Unauthorized
from ..backend.home import IDENTITY_HEADER
from ..backend.settings.saved import SavedSettings
from ..backend.store.keys import PREFIX, Key, Keys
from ..backend.wire.messages import Message
from .failures import json_failure
from .paths import is_inference, is_page, with_hint

OPEN_PATHS = ("/health", "/login")
NAMED_KEY = "mlx_console.key"
SAFE_METHODS = ("GET", "HEAD")
SECURITY_HEADERS = {
    "content-security-policy": "default-src 'self'; img-src 'self' data:; base-uri 'none'; "
    "form-action 'self'; frame-ancestors 'none'",
    "x-content-type-options": "nosniff",
    "referrer-policy": "same-origin",
}


def is_loopback(host: str) -> bool:
    try:
        return host.lower() == "localhost" or ipaddress.ip_address(host.strip("[]")).is_loopback
    except ValueError:
        return False


class Access:
    def __init__(self, key: str | None, host: str, port: int) -> None:
        self.key = key
        self.loopback_only = is_loopback(host)
        # Browsers share cookies between ports, so each console has its own name.
        self.cookie = f"mlx_console_{port}"
        # One for each browser that has logged in. Digests, so that a look-up's time tells nothing.
        self._sessions: set[bytes] = set()
        # For commands, which read it from the home folder. It ends with this process.
        self.token = secrets.token_urlsafe(32)

    def accepts_key(self, key: str) -> bool:
        return self.key is None or _equal(key, self.key)

    def log_in(self) -> str:
        """The value of a new cookie."""
        session = secrets.token_urlsafe(32)
        self._sessions.add(_digest(session))
        return session

    def log_out(self, request: Request) -> None:
        self._sessions.discard(_digest(request.cookies.get(self.cookie, "")))

    def is_logged_in(self, request: Request) -> bool:
        return _digest(request.cookies.get(self.cookie, "")) in self._sessions

    def admits(self, request: Request) -> bool:
        """As its administrator."""
        return self.is_logged_in(request) or any(
            self.accepts_key(given) or _equal(given, self.token) for given in _presented(request)
        )


def access_of(request: Request) -> Access:
    access: Access = request.app.state.access
    return access


def _digest(session: str) -> bytes:
    return hashlib.sha256(session.encode(errors="replace")).digest()


def _presented(request: Request) -> tuple[str, str]:
    scheme, _, bearer = request.headers.get("authorization", "").partition(" ")
    return bearer.strip() if scheme.lower() == "bearer" else "", request.headers.get(
        "x-api-key", ""
    )


def key_of(request: Request) -> Key | None:
    """The named key that a request was let in with."""
    key: Key | None = request.scope.get(NAMED_KEY)
    return key


def _equal(given: str, expected: str) -> bool:
    return secrets.compare_digest(given.encode(errors="replace"), expected.encode(errors="replace"))


def guards(access: Access, settings: SavedSettings, keys: Keys, identity: str) -> list[Middleware]:
    """Outermost first. A preflight carries no key, and a page must be able to read a 401."""
    return [
        Middleware(OriginGuard, access=access, settings=settings, identity=identity),
        Middleware(ListedOrigins, settings=settings),
        Middleware(KeyGuard, access=access, keys=keys),
    ]


class OriginGuard:
    """Refuses other names for this machine, and other web pages. CORS alone only hides the answer."""

    def __init__(
        self, app: ASGIApp, access: Access, settings: SavedSettings, identity: str
    ) -> None:
        self._app = app
        self._headers = SECURITY_HEADERS | {IDENTITY_HEADER: identity}
        self._access = access
        self._settings = settings

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            await self._app(scope, receive, send)
            return

        async def send_with_headers(event: AsgiEvent) -> None:
            if event["type"] == "http.response.start":
                MutableHeaders(scope=event).update(self._headers)
            await send(event)

        request = Request(scope)
        answer = self._app
        try:
            self._check_host(request.headers.get("host", ""))
            listed = request.headers.get("origin") in self._settings.console.allowed_origins
            if not (listed and is_inference(scope["path"])):
                _check_origin(request)
        except Forbidden as error:
            answer = json_failure(scope["path"], error)
        await answer(scope, receive, send_with_headers)

    def _check_host(self, host: str) -> None:
        """A page can point a name of its own at 127.0.0.1. Beyond loopback, the key stops it."""
        name = host
        if not host.endswith("]"):  # or it is an IPv6 address with no port
            name = host.rpartition(":")[0] or host
        if self._access.loopback_only and not is_loopback(name):
            raise Forbidden(
                Message(
                    "This console answers only as localhost or 127.0.0.1. To reach it by another "
                    "name, start it with --host and --api-key."
                )
            )


class ListedOrigins(CORSMiddleware):
    """CORS for `allowed_origins`, which can change while the console runs."""

    def __init__(self, app: ASGIApp, settings: SavedSettings) -> None:
        super().__init__(
            app,
            allow_methods=("GET", "POST", "DELETE"),
            allow_headers=("*",),
            allow_private_network=True,  # Chrome asks this for a public page that calls localhost
            expose_headers=("retry-after", "x-request-id"),
        )
        self._settings = settings

    def is_allowed_origin(self, origin: str) -> bool:
        return origin in self._settings.console.allowed_origins


class KeyGuard:
    def __init__(self, app: ASGIApp, access: Access, keys: Keys) -> None:
        self._app = app
        self._access = access
        self._keys = keys

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        answer = self._app
        try:
            if scope["type"] == "http" and not self._lets_in(Request(scope)):
                answer = _ask_for_key(Request(scope))
        except ConsoleError as error:
            answer = json_failure(scope["path"], error)
        await answer(scope, receive, send)

    def _lets_in(self, request: Request) -> bool:
        path = request.scope["path"]
        if path in OPEN_PATHS or path.startswith("/static/"):
            return True
        key = self._named_key(request)
        if key is None:
            return self._access.admits(request)
        if not is_inference(path):
            problem = Message("This key is for inference only: it opens /v1 and /ollama.")
            raise Forbidden(with_hint(problem, path))
        request.scope[NAMED_KEY] = key
        return True

    def _named_key(self, request: Request) -> Key | None:
        """One that has been revoked is refused, even by a console that needs no key."""
        own = self._access.key or ""
        given = [one for one in _presented(request) if one.startswith(PREFIX)]
        given = [one for one in given if not _equal(one, own)]
        for secret in given:
            key = self._keys.find(secret)
            if key:
                return key
        if given:
            raise Unauthorized(
                Message("This key has been revoked, or is another console's."),
                code="invalid_api_key",
            )
        return None


def _ask_for_key(request: Request) -> Response:
    path = request.scope["path"]
    if not is_page(path):
        error = Unauthorized(
            Message("This console needs its API key, as a Bearer token or in x-api-key."),
            code="invalid_api_key",
        )
        return json_failure(path, error)
    if request.headers.get("hx-request"):
        return Response(status_code=401)  # static/connection.js then leads to the login
    target = "/"
    if request.method == "GET":
        target = f"{path}?{request.scope['query_string'].decode('latin-1')}".removesuffix("?")
    return RedirectResponse(f"/login?next={quote(target)}", 303)


def _check_origin(request: Request) -> None:
    headers = request.headers
    origin = headers.get("origin")
    if origin is not None:
        foreign = origin.partition("://")[2] != headers.get("host")
    else:
        followed_link = (
            request.method in SAFE_METHODS and headers.get("sec-fetch-mode") == "navigate"
        )
        foreign = headers.get("sec-fetch-site") in ("cross-site", "same-site") and not followed_link
    if foreign:
        raise Forbidden(
            Message(
                "Requests from other web pages are refused. For inference, the admin can list an "
                "origin in allowed_origins."
            )
        )
