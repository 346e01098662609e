"""What a model or its engine cannot do with a request."""

from collections.abc import Mapping

from ..catalog.attached_model import AttachedModel
from ..catalog.checkpoint import Model
from ..conversation.turns import Conversation, Turn
from ..engines.registry import Engine
from ..errors import BadRequest, ContextExceeded, TooLarge
from ..protocols.base import Call
from ..protocols.embeddings import inputs_of
from ..protocols.limits import MAX_TEXT_CHARACTERS, MAX_TOOL_VALUES, too_much_text
from ..settings.schema import ModelSettings
from ..supervisor.worker import Worker
from ..wire.messages import Message

# No tokenizer packs more text than this into a token, on average. Far longer prompts are
# refused by their size, since tokenizing them takes minutes and gigabytes.
MOST_CHARACTERS_PER_TOKEN = 24
ALWAYS_TOKENIZED = 1_000_000


def check_model(call: Call, model: Model) -> None:
    """What can be refused without loading the model."""
    if not _can_do(model, call.protocol.task) and not model.problem:
        raise BadRequest(
            Message(
                "{model} is a model of the kind '{kind}', which {route} cannot use.",
                model=model.id,
                kind=Message.term(str(model.kind)),
                route=call.protocol.path,
            ),
            "model",
        )
    if call.body.get("instruction", "").strip() and not model.generates:
        raise BadRequest(
            Message("instruction: {model} is a cross-encoder, which takes none.", model=model.id),
            "instruction",
        )
    _check_tools(call.conversation)
    if not model.is_attached:  # only its server knows its vocabulary
        _check_token_ids(call, model)


def _check_token_ids(call: Call, model: Model) -> None:
    sampling = call.conversation.options.sampling
    vocabulary = model.text_value("vocab_size") or 0
    if vocabulary and sampling.get("top_k", 0) >= vocabulary:
        raise BadRequest(
            Message(
                "top_k must be below the model's vocabulary of {vocabulary} tokens.",
                vocabulary=vocabulary,
            ),
            "top_k",
        )
    for token in sampling.get("logit_bias", {}):
        is_number = token.isascii() and token.isdigit() and len(token) < 10
        if not is_number or int(token) >= vocabulary:
            raise unknown_token("logit_bias", token, vocabulary)
    for tokens in _token_arrays(call):
        if max(tokens) >= vocabulary:
            raise unknown_token("input", str(max(tokens)), vocabulary)


def _check_tools(conversation: Conversation) -> None:
    values: list[object] = [tool.parameters for tool in conversation.described_tools]
    for value in values:  # it grows, until it has them all
        if isinstance(value, dict):
            values += value.values()
        elif isinstance(value, list):
            values += value
        if len(values) > MAX_TOOL_VALUES:
            raise TooLarge(
                Message(
                    "The tools' schemas have more than {limit:,} values.", limit=MAX_TOOL_VALUES
                ),
                "tools",
            )


def _can_do(model: Model, task: str) -> bool:
    if isinstance(model, AttachedModel) and model.is_kind_guessed:
        return True
    if task == "load":
        return True
    if task == "embed":
        return model.kind == "embedding"
    if task == "transcribe":
        return model.kind == "transcription"
    if task == "rank":
        return model.kind == "reranker"
    if task == "tokenize" and model.kind in ("embedding", "reranker"):
        return True
    return model.generates or model.is_accessory  # whose load says what it is for


def _token_arrays(call: Call) -> list[list[int]]:
    if call.protocol.task != "embed":
        return []
    return [one for one in inputs_of(call.body) if isinstance(one, list)]


def unknown_token(field: str, token: str, vocabulary: int) -> BadRequest:
    return BadRequest(
        Message(
            "{field}: '{token}' is not a token id of this model, which has {vocabulary}.",
            field=field,
            token=token[:20],
            vocabulary=vocabulary,
        ),
        field,
    )


def check_size(call: Call, readable: Conversation, model: Model, settings: ModelSettings) -> None:
    """Documents count with their text, which the body's own size does not show."""
    in_turns = sum(len(p) for turn in readable.turns for p in turn.parts if isinstance(p, str))
    characters = max(call.characters, in_turns)
    limit = settings.context_length or model.context_length
    fewest_tokens = characters // MOST_CHARACTERS_PER_TOKEN
    field = call.protocol.prompt_field
    if in_turns > MAX_TEXT_CHARACTERS:
        raise too_much_text(field)
    if (
        call.protocol.generates
        and limit
        and characters > ALWAYS_TOKENIZED
        and fewest_tokens > limit
    ):
        raise ContextExceeded(fewest_tokens, limit, field, estimated=True)


def check_worker(call: Call, worker: Worker) -> None:
    launch = worker.launch
    conversation = call.conversation
    is_chat = call.protocol.task in ("chat", "count")
    if not launch.runs_loop:
        _check_server(call, launch.engine)
    elif is_chat and all(map(_is_blank, conversation.turns)):
        field = call.protocol.prompt_field
        raise BadRequest(Message("{field}: every message is empty.", field=field), field)


def _is_blank(turn: Turn) -> bool:
    return not (turn.text.strip() or turn.has_attachments or turn.calls or turn.reasoning.strip())


def _check_server(call: Call, engine: Engine) -> None:
    """A foreign engine is sent what mlx-vlm's own server is known to lack, since it may have that."""
    options = call.conversation.options
    ignored = {
        "truncate": call.body.get("truncate") is False,
        "max_tokens_per_doc": "max_tokens_per_doc" in call.body,
    }
    if not engine.is_foreign:
        ignored |= {"min_p": bool(options.sampling.get("min_p")), "grammar": bool(options.grammar)}
        if call.conversation.continues:
            raise BadRequest(
                Message(
                    "messages: the engine '{engine}' cannot continue an assistant's message.",
                    engine=engine.name,
                ),
                "messages",
            )
        if _token_arrays(call):
            raise BadRequest(
                Message(
                    "input: the engine '{engine}' embeds only texts, not token ids.",
                    engine=engine.name,
                ),
                "input",
            )
    refuse_ignored(ignored, engine)


def refuse_ignored(is_asked_for: Mapping[str, object], engine: Engine) -> None:
    """For the fields that this engine may pass over without a word."""
    for name in filter(is_asked_for.get, is_asked_for):
        raise BadRequest(
            Message(
                "{field} cannot be used on the engine '{engine}', which may ignore it.",
                field=name,
                engine=engine.name,
            ),
            name,
        )
