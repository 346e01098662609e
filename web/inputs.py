"""Read what a request brings, with errors that name the field."""

import io
import re
from collections.abc import Mapping
from typing import Any, ClassVar, TypeVar

from pydantic import (
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    FiniteFloat,
    TypeAdapter,
    ValidationError,
    ValidationInfo,
)
from starlette.datastructures import FormData
from starlette.exceptions import HTTPException
from starlette.middleware.body_limit import RequestBodyLimitMiddleware
from starlette.requests import Request, empty_send
from starlette.types import Receive, Scope, Send

from ..backend.common import large_bodies
from ..backend.common.units import MB
from ..backend.common.validation import HAS_NUL, complaint_about
from ..backend.console import Console
from ..backend.errors import BadRequest, TooLarge, about_field
from ..backend.protocols import limits
from ..backend.store.requests import MAX_ID
from ..backend.wire.messages import Message

MAX_ADMIN_BYTES = MB
MAX_FORM_BYTES = 4 * MB
DIGITS = re.compile("[0-9]{1,19}")
SECONDS = TypeAdapter(FiniteFloat)
BOOLEAN = TypeAdapter(bool)
ONLY_UNLOAD_IS_FORCED = Message("force must be false here: only an unload can be forced.")


class Input(BaseModel):
    """A query or a small body. A field's docstring is its description in the API's own."""

    model_config = ConfigDict(use_attribute_docstrings=True, defer_build=True)
    # What to say of a field that is missing or wrong, where pydantic's words would not help.
    hints: ClassVar[dict[str, Message]] = {}


InputType = TypeVar("InputType", bound=Input)


def validated(schema: type[InputType], values: Mapping[str, Any]) -> InputType:
    try:
        return schema.model_validate(values)
    except ValidationError as error:
        complaint = error.errors()[0]
        name = str(complaint["loc"][0])
        raise BadRequest(
            schema.hints.get(name) or complaint_about(name, complaint, schema, [name]), name
        ) from error


def read_query(schema: type[InputType], query: Mapping[str, str]) -> InputType:
    """A form sends its empty fields too. It sends no empty flag, and a bare `?wait` is not a no."""
    flags = [name for name, field in schema.model_fields.items() if field.annotation is bool]
    return validated(schema, {name: text for name, text in query.items() if text or name in flags})


def up_to(most: int) -> tuple[Any, Any]:
    """Annotates a whole number in a query."""

    def read(text: str, field: ValidationInfo) -> int:
        return whole_number(text, field.field_name or "", 0, most)

    return Field(ge=0, le=most), BeforeValidator(read)


def console_of(request: Request) -> Console:
    console: Console = request.app.state.console
    return console


async def read_body(request: Request, limit: int) -> bytes:
    """Starlette's limit covers the read alone: on a whole route, it would answer in plain text."""
    body = io.BytesIO()

    async def read(scope: Scope, receive: Receive, send: Send) -> None:
        try:
            async for piece in Request(scope, receive).stream():
                body.write(piece)
        except HTTPException as error:
            raise TooLarge(
                Message("The body is larger than {mb} MB.", mb=limit // MB), "body"
            ) from error

    await RequestBodyLimitMiddleware(read, limit)(request.scope, request.receive, empty_send)
    return body.getvalue()


async def read_json(request: Request) -> dict[str, Any]:
    data = await read_body(request, MAX_ADMIN_BYTES)
    return await large_bodies.run(len(data), lambda: limits.parse(data)[0])


def whole_number(text: str | None, name: str, default: int, most: int = MAX_ID) -> int:
    if not text:
        return default
    if not DIGITS.fullmatch(text) or int(text) > most:
        refusal = Message("{name} must be a whole number from 0 to {most:,}.", name=name, most=most)
        raise BadRequest(refusal, name)
    return int(text)


def flag(fields: Mapping[str, str], name: str) -> bool:
    """Of a query or a form. One that is absent is false."""
    try:
        return BOOLEAN.validate_python(fields.get(name, False))
    except ValidationError as error:
        raise BadRequest(complaint_about(name, error.errors()[0]), name) from error


def seconds(text: str | None, name: str) -> float | None:
    if not text:
        return None
    try:
        return SECONDS.validate_strings(text)
    except ValidationError as error:
        raise BadRequest(Message("{name} must be a number of seconds.", name=name), name) from error


async def read_form(request: Request) -> dict[str, str]:
    """Its text fields. Of several with one name the last counts, as a checkbox needs."""
    data = await read_body(request, MAX_FORM_BYTES)

    async def receive() -> dict[str, Any]:
        return {"type": "http.request", "body": data}

    async with Request(request.scope, receive).form() as form:
        return text_fields(form)


def text_fields(form: FormData) -> dict[str, str]:
    fields = {name: value for name, value in form.multi_items() if isinstance(value, str)}
    for name, value in fields.items():
        if "\0" in name or "\0" in value:
            raise BadRequest(about_field(name.replace("\0", ""), HAS_NUL), name)
    return fields
