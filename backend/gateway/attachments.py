"""Turn a request's images and documents into what its model can take.

A person who sends a file that cannot be used gets an error. A tool's file never ends the
conversation, since its client would resend it for ever: the model is told what was there.
"""

import asyncio
from collections.abc import Hashable
from dataclasses import dataclass, field, replace

import cachetools
import xxhash

from ..bounded.work import Work
from ..catalog.checkpoint import Model
from ..common.units import GB, MB
from ..conversation import documents
from ..conversation.turns import INSTRUCTION_ROLES, Conversation, Document, Image, Part
from ..errors import BadRequest, TooLarge
from ..portable.bounds import Bounds, Exceeded
from ..portable.image_shapes import Size
from ..protocols import limits
from ..protocols.base import MAX_NOTES, Call
from ..protocols.limits import field_name
from ..wire.messages import Message
from . import image_files, images

UNSEEN_IMAGE = "[An image was here. It cannot be shown to this model.]"
# A document's time grows with its size, so that a small one is refused soon.
LEAST_SECONDS = 5
SECONDS_PER_MB = 50
MOST_SECONDS = 120
READING_BYTES = 1 * GB
KEPT_CHARACTERS = 16_000_000

# An agent resends a document with every turn, and a long one takes seconds to read. Each key has
# its own entries, as for images.
_texts: cachetools.LRUCache[Hashable, str] = cachetools.LRUCache(
    KEPT_CHARACTERS, getsizeof=lambda text: len(text) + 1000
)


@dataclass
class Readable:
    """A conversation with no documents left, and only images that the model can see."""

    conversation: Conversation
    image_digests: list[str] = field(default_factory=list)
    notes: list[Message] = field(default_factory=list)


async def resolve(
    call: Call, model: Model, allow_remote: bool, key_id: str = "", most_pixels: int | None = None
) -> Readable:
    """One key's files wait for each other, and for no other's."""
    conversation = call.conversation
    if not any(turn.has_attachments for turn in conversation.turns):
        return Readable(conversation)
    _check_count([document for turn in conversation.turns for document in turn.documents])
    if model.may_take_images:
        await images.check_together(
            [one for turn in conversation.turns for one in turn.images], key_id, most_pixels
        )
    resolver = _Resolver(call, model, allow_remote, key_id, most_pixels)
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


def _check_count(sent: list[Document]) -> None:
    if len(sent) > limits.MAX_DOCUMENTS:
        raise TooLarge(
            Message("A request may have {limit:,} documents.", limit=limits.MAX_DOCUMENTS),
            field_name(sent[limits.MAX_DOCUMENTS].path),
        )


async def _text_of(url: str, key_id: str) -> str | Message:
    """The text, or as a `Message`, why there is none."""
    name = key_id, xxhash.xxh3_128_digest(url.encode())
    if name not in _texts:
        megabytes = len(url) * 3 / 4 / MB
        seconds = min(MOST_SECONDS, round(LEAST_SECONDS + SECONDS_PER_MB * megabytes))
        reading = Work(documents.text_of, Bounds(seconds, READING_BYTES))
        try:
            _texts[name] = await reading.run(key_id, url)
        except Exceeded as error:
            _texts[name] = error.reason
    return _texts[name]


def _note_of_scaling(before: Size, after: Size) -> Message:
    return Message(
        "An image of {width} x {height} pixels was scaled down to {new_width} x {new_height}, for "
        "max_image_pixels.",
        width=before[0],
        height=before[1],
        new_width=after[0],
        new_height=after[1],
    )


class _Resolver:
    def __init__(
        self, call: Call, model: Model, allow_remote: bool, key_id: str, most_pixels: int | None
    ) -> None:
        self.digests: list[str] = []
        self.notes: list[Message] = []
        self._call = call
        self._model = model
        self._allow_remote = allow_remote
        self._key_id = key_id
        self._most_pixels = most_pixels
        # What the files so far have turned into.
        self._characters = 0
        self._pixels = 0
        self._converted_bytes = 0

    async def part(self, part: Part, from_tool: bool) -> Part:
        await asyncio.sleep(0)  # a body can have tens of thousands, and streams must go on
        if isinstance(part, Document):
            return await self._document(part, from_tool)
        if isinstance(part, str):
            return part
        if from_tool and not self._model.may_take_images:
            self.notes.append(Message("This is a text model, so it was told where an image was."))
            return UNSEEN_IMAGE
        try:
            checked = await self._checked(part)
        except (BadRequest, TooLarge) as error:
            if not from_tool:
                raise
            self._note_unused(error.message)
            return UNSEEN_IMAGE
        return self._take(part, checked)

    async def _checked(self, image: Image) -> image_files.Checked:
        name = field_name(image.path)
        if not self._model.may_take_images:
            raise BadRequest(
                Message(
                    "{field}: {model} is a text model, and cannot read an image.",
                    field=name,
                    model=self._model.id,
                ),
                name,
            )
        if image.url.startswith(("http://", "https://")):
            await images.fetch_into(self._call.body, image, self._allow_remote, self._key_id)
        return await images.check(image.url, name, self._key_id, self._most_pixels)

    def _take(self, image: Image, checked: image_files.Checked) -> Image:
        self._pixels += checked.pixels
        if self._pixels > limits.MAX_REQUEST_PIXELS:
            raise images.too_many_pixels(field_name(image.path))
        self._converted_bytes += len(checked.converted or "")
        if self._converted_bytes > image_files.MAX_CONVERTED_BYTES:
            raise image_files.too_much_converted(field_name(image.path))
        self.digests.append(checked.digest)
        if checked.is_flattened:
            self.notes.append(Message("A transparent or 16-bit image was put on white, in 8 bits."))
        if checked.scaled_to:
            self.notes.append(_note_of_scaling(checked.size, checked.scaled_to))
        return Image(checked.converted or image.url)

    async def _document(self, document: Document, from_tool: bool) -> str:
        text = await _text_of(document.url, self._key_id)
        name = field_name(document.path)
        title = f"The document {document.name}" if document.name else "A document"
        if not isinstance(text, Message):
            self._characters += len(text)
            if self._characters > limits.MAX_TEXT_CHARACTERS:
                raise limits.too_much_text(name)
            self.notes.append(
                Message("The model was given a document's text, without its pictures.")
            )
            return f"[{title} says:]\n{text}"
        refusal = images.unreadable(name, text)
        if not from_tool:
            raise refusal
        self._note_unused(refusal.message)
        return f"[{title} was here. It cannot be read: {text}.]"

    def _note_unused(self, problem: Message) -> None:
        self.notes.append(Message("{problem} The model was told so.", problem=problem))
