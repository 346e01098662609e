"""/v1/tokenize and /v1/detokenize, with vLLM's fields."""

from ..conversation.turns import Conversation, Json, Turn
from ..errors import BadRequest
from ..wire.messages import Message
from . import unread
from .base import Call, Protocol, Writer
from .chat import Chat, ChatRequest
from .completions import TokenId
from .fields import Items, Name, Schema


class TokenOptions(Schema):
    add_special_tokens: bool | None = None
    return_token_strs: bool | None = None


class TokenizeRequest(TokenOptions):
    model: Name
    prompt: str
    suffix: str | None = None


class TokenizeChatRequest(ChatRequest, TokenOptions):
    add_generation_prompt: bool | None = None


class DetokenizeRequest(Schema):
    model: Name
    tokens: Items[TokenId]


class TokensWriter(Writer):
    def whole(self) -> Json:
        tokenized = self.reply.tokenized
        assert tokenized
        return {
            "tokens": tokenized.tokens,
            "count": len(tokenized.tokens),
            "max_model_len": tokenized.window,
            "token_strs": tokenized.names,
        }


class TextWriter(Writer):
    def whole(self) -> Json:
        return {"prompt": self.reply.prompt_text}


class TokenizeChat(Chat):
    """It takes a whole chat completions request, and fits it to the model as a count does."""

    route = "tokenize"
    schema = TokenizeChatRequest
    writer = TokensWriter
    task = "count"

    def check(self, body: Json) -> None:
        if body.get("add_special_tokens"):  # the template has written them
            raise unread.not_supported("add_special_tokens", "true", self.path)
        for name in ("stream", "n"):  # which say how a reply would be sent
            body.pop(name, None)
        super().check(body)


class Tokenize(Protocol):
    route = "tokenize"
    schema = TokenizeRequest
    writer = TokensWriter
    task = "tokenize"
    prompt_field = "prompt"

    def validate(self, body: Json, characters: int = 0) -> Call:
        has_messages = body.get("messages") is not None
        if has_messages == (body.get("prompt") is not None):
            raise BadRequest(Message("Give either prompt or messages."), "prompt")
        if has_messages:
            return TokenizeChat().validate(body, characters)
        return super().validate(body, characters)

    def read(self, body: Json, notes: list[Message]) -> Conversation:
        if "messages" in body:
            return TokenizeChat().read(body, notes)
        return Conversation([Turn("user", [body["prompt"]])], suffix=body.get("suffix") or None)


class Detokenize(Protocol):
    route = "detokenize"
    schema = DetokenizeRequest
    writer = TextWriter
    task = "tokenize"
    prompt_field = "tokens"

    def read(self, body: Json, notes: list[Message]) -> Conversation:
        return Conversation([Turn("user", [str(body["tokens"])])], prompt_ids=body["tokens"])
