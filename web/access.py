"""Who may talk to the console: the checks of Host, Origin and key."""

import ipaddress
import secrets
from urllib.parse import quote

from starlette.datastructures import MutableHeaders
from starlette.requests import Request
from starlette.responses import RedirectResponse, Response
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from ..backend.errors import ConsoleError, Forbidden, Unauthorized
from ..backend.settings.saved import SavedSettings
from .failures import is_page, json_failure

OPEN_PATHS = ("/health", "/login")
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
        self.session = secrets.token_urlsafe(32)

    def accepts_key(self, key: str) -> bool:
        return self.key is None or _equal(key, self.key)

    def admits(self, request: Request) -> bool:
        scheme, _, bearer = request.headers.get("authorization", "").partition(" ")
        return (
            self.accepts_key(bearer.strip() if scheme.lower() == "bearer" else "")
            or self.accepts_key(request.headers.get("x-api-key", ""))
            or _equal(request.cookies.get(self.cookie, ""), self.session)
        )


def _equal(given: str, expected: str) -> bool:
    return secrets.compare_digest(given.encode(errors="replace"), expected.encode(errors="replace"))


class Guard:
    def __init__(self, app: ASGIApp, access: Access, settings: SavedSettings) -> None:
        self._app = app
        self._access = access
        self._settings = settings

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            await self._app(scope, receive, send)
            return
        request = Request(scope)
        shared = self._shared_origin(request)

        async def send_with_headers(message: Message) -> None:
            if message["type"] == "http.response.start":
                headers = MutableHeaders(scope=message)
                headers.update(SECURITY_HEADERS)
                if shared:
                    headers["access-control-allow-origin"] = shared
                    headers["access-control-expose-headers"] = "retry-after, x-request-id"
                    headers.add_vary_header("origin")
            await send(message)

        try:
            answer = self._check(request, shared)
        except ConsoleError as error:
            answer = json_failure(scope["path"], error)
        await (answer or self._app)(scope, receive, send_with_headers)

    def _shared_origin(self, request: Request) -> str | None:
        origin = request.headers.get("origin")
        listed = origin in self._settings.console.allowed_origins
        return origin if listed and request.scope["path"].startswith("/v1/") else None

    def _check(self, request: Request, shared: str | None) -> Response | None:
        self._check_host(request.headers.get("host", ""))
        if not shared:
            _check_origin(request)
        elif request.method == "OPTIONS":
            asked = request.headers.get("access-control-request-headers", "")
            allowed = {
                "access-control-allow-methods": "GET, POST",
                "access-control-allow-headers": asked,
            }
            return Response(status_code=204, headers=allowed)
        path = request.scope["path"]
        if path in OPEN_PATHS or path.startswith("/static/") or self._access.admits(request):
            return None
        if not is_page(path):
            raise Unauthorized(
                "This console needs its API key, as a Bearer token or in x-api-key.",
                code="invalid_api_key",
            )
        if request.headers.get("hx-request"):
            return Response(status_code=401, headers={"hx-redirect": "/login"})
        target = f"{path}?{request.scope['query_string'].decode('latin-1')}".removesuffix("?")
        return RedirectResponse(
            f"/login?next={quote(target if request.method == 'GET' else '/')}", 303
        )

    def _check_host(self, host: str) -> None:
        """A page can point a name of its own at 127.0.0.1. Beyond loopback, the key stops it."""
        name = host if host.endswith("]") else host.rpartition(":")[0] or host
        if self._access.loopback_only and not is_loopback(name):
            raise Forbidden(
                "This console answers only as localhost or 127.0.0.1. To reach it by another "
                "name, start it with --host and --api-key."
            )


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
            "Requests from other web pages are refused. "
            "For /v1, the admin can list an origin in allowed_origins."
        )
