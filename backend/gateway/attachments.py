"""Turn a request's images and documents into what its model can take.

A person who sends a file that cannot be used gets an error. A tool's file never ends the
conversation, since its client would resend it for ever: the model is told what was there.
"""

import asyncio
from dataclasses import dataclass, field, replace

from ..catalog.checkpoint import Model
from ..conversation import documents
from ..conversation.turns import INSTRUCTION_ROLES, Conversation, Document, Image, Part
from ..errors import BadRequest, TooLarge
from ..messages import Message
from ..protocols.base import MAX_NOTES, Call
from ..protocols.limits import MAX_IMAGES, field_name
from . import images

UNSEEN_IMAGE = "[An image was here. It cannot be shown to this model.]"


@dataclass
class Readable:
    """A conversation with no documents left, and only images that the model can see."""

    conversation: Conversation
    image_digests: list[str] = field(default_factory=list)
    notes: list[Message] = field(default_factory=list)


async def resolve(call: Call, model: Model, allow_remote: bool) -> Readable:
    conversation = call.conversation
    if not any(turn.has_attachments for turn in conversation.turns):
        return Readable(conversation)
    resolver = _Resolver(call, model, allow_remote)
    turns, from_tool = [], False
    for turn in conversation.turns:
        # Clients whose protocol has no place for a tool's file send it as the user's next turn.
        if turn.role not in ("user", *INSTRUCTION_ROLES):
            from_tool = turn.role == "tool"
        if turn.has_attachments:
            parts = [await resolver.part(part, from_tool) for part in turn.parts]
            turns.append(replace(turn, parts=parts))
        else:
            turns.append(turn)
    notes = list(dict.fromkeys(resolver.notes))[:MAX_NOTES]
    return Readable(replace(conversation, turns=turns), resolver.digests, notes)


class _Resolver:
    def __init__(self, call: Call, model: Model, allow_remote: bool) -> None:
        self.digests: list[str] = []
        self.notes: list[Message] = []
        self._call = call
        self._model = model
        self._allow_remote = allow_remote
        sent = [image for turn in call.conversation.turns for image in turn.images]
        if model.kind != "text" and len(sent) > MAX_IMAGES:
            raise TooLarge(
                Message("A request may have {limit} images.", limit=MAX_IMAGES),
                field_name(sent[MAX_IMAGES].path),
            )

    async def part(self, part: Part, from_tool: bool) -> Part:
        await asyncio.sleep(0)  # a body can have tens of thousands, and streams must go on
        if isinstance(part, Document):
            return await self._document(part, from_tool)
        if isinstance(part, str):
            return part
        if self._model.kind == "text" and from_tool:
            self.notes.append(Message("This is a text model, so it was told where an image was."))
            return UNSEEN_IMAGE
        try:
            return await self._image(part)
        except (BadRequest, TooLarge) as error:
            if not from_tool:
                raise
            self._note_unused(error.message)
            return UNSEEN_IMAGE

    async def _image(self, image: Image) -> Image:
        name = field_name(image.path)
        if self._model.kind == "text":
            raise BadRequest(
                Message(
                    "{field}: {model} is a text model, and cannot read an image.",
                    field=name,
                    model=self._model.id,
                ),
                name,
            )
        if image.url.startswith(("http://", "https://")):
            await images.fetch_into(self._call.body, image, self._allow_remote)
        digest, flattened = await asyncio.to_thread(images.check, image.url, name)
        self.digests.append(digest)
        if flattened:
            self.notes.append(Message("A transparent or 16-bit image was put on white, in 8 bits."))
        return Image(flattened or image.url)

    async def _document(self, document: Document, from_tool: bool) -> str:
        text = await asyncio.to_thread(lambda: documents.text_of(document.url.encode()))
        title = f"The document {document.name}" if document.name else "A document"
        if not isinstance(text, Message):
            self.notes.append(
                Message("The model was given a document's text, without its pictures.")
            )
            return f"[{title} says:]\n{text}"
        name = field_name(document.path)
        problem = Message("{field} cannot be read: {reason}.", field=name, reason=text)
        if not from_tool:
            raise BadRequest(problem, name)
        self._note_unused(problem)
        return f"[{title} was here. It cannot be read: {text}.]"

    def _note_unused(self, problem: Message) -> None:
        self.notes.append(Message("{problem} The model was told so.", problem=problem))
