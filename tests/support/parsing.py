"""Run the reply parser on a text, with no engine."""

import json

from mlx_console.backend.conversation import families
from mlx_console.backend.conversation.parser import ReplyParser
from mlx_console.backend.conversation.reply import Passage, Reply
from mlx_console.backend.conversation.turns import Tool
from mlx_console.backend.watch.reply_watch import ReplyWatch

FAMILIES = {family.name: family for family in families.ALL}
TEXT, NUMBER = {"type": "string"}, {"type": "integer"}
TOOLS = [
    Tool("f", None, {"type": "object", "properties": {"v": TEXT, "w": TEXT, "n": NUMBER}}),
    Tool("g", None, {"type": "object", "properties": {}}),
]


def parse(family, pieces, tools=TOOLS, cut_off=False):
    """The parts in order, and the kinds of finding. An unfinished call has its arguments as text."""
    family = FAMILIES.get(family, family)
    watch = ReplyWatch()
    watch.expect_markers(family.reasoning)
    reply = Reply(watch)
    parser = ReplyParser(family, tools, reply)
    for piece in [pieces] if isinstance(pieces, str) else pieces:
        parser.feed(piece)
    parser.finish(cut_off)
    reply.finish()
    watch.finish(ended=not cut_off)
    parts = []
    for part in reply.parts:
        if isinstance(part, Passage):
            parts.append((part.channel, part.text))
        else:
            parts.append((part.name, json.loads(part.arguments) if part.whole else part.arguments))
    return parts, sorted({finding["kind"] for finding in watch.findings})
