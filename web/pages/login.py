"""Logging in and out, for a console with an API key."""

import asyncio
import re

from starlette.datastructures import QueryParams
from starlette.requests import Request
from starlette.responses import RedirectResponse, Response
from starlette.routing import Route

from ..access import access_of
from ..inputs import read_body
from ..rendering import render

# A path of this console: browsers read // and /\ as another host.
OWN_PATH = re.compile(r"/(?![/\\])[!-~]*")
WRONG_KEY_SECONDS = 0.5
MAX_FORM_BYTES = 1_000_000


async def login(request: Request) -> Response:
    access = access_of(request)
    asked = request.query_params.get("next", "/")
    target = asked if OWN_PATH.fullmatch(asked) else "/"
    if access.key is None:
        return RedirectResponse(target, 303)
    if request.method == "POST":
        form = QueryParams(await read_body(request, MAX_FORM_BYTES))
        if access.accepts_key(form.get("key", "")):
            response = RedirectResponse(target, 303)
            access.log_out(request)  # the cookie that this one replaces
            response.set_cookie(access.cookie, access.log_in(), httponly=True, samesite="lax")
            return response
        await asyncio.sleep(WRONG_KEY_SECONDS)
    wrong = request.method == "POST"
    return render(request, "login.html", {"wrong": wrong, "target": target}, 401 if wrong else 200)


async def logout(request: Request) -> Response:
    access = access_of(request)
    access.log_out(request)
    response = RedirectResponse("/login", 303)
    response.delete_cookie(access.cookie, httponly=True, samesite="lax")
    return response


routes = [
    Route("/login", login, methods=["GET", "POST"]),
    Route("/logout", logout, methods=["POST"]),
]
