"""What a model or its engine cannot do with token ids, a suffix, or a prompt's logprobs."""

from ..conversation.reply import Reply
from ..engines.registry import Engine
from ..errors import BadRequest, TooLarge
from ..planning.launch import Launch
from ..protocols.base import Call
from ..wire.messages import Message
from .checks import refuse_ignored, unknown_token

# An answer is held whole until it is sent. This is 100,000 tokens with 20 alternatives each.
MAX_PROMPT_LOGPROBS = 2_500_000


def check(call: Call, launch: Launch) -> None:
    if not launch.runs_loop:
        _check_server(call, launch.engine)
    highest = max(call.conversation.prompt_ids or [-1])
    vocabulary = launch.model.text_value("vocab_size") or 0
    if highest >= vocabulary and not launch.model.is_attached:
        raise unknown_token(call.protocol.prompt_field, str(highest), vocabulary)


def _check_server(call: Call, engine: Engine) -> None:
    """A foreign server is sent what it cannot ignore unnoticed: token ids, and `logprobs`."""
    if call.protocol.route in ("tokenize", "detokenize"):
        message = Message(
            "The engine {engine} has no /v1/{route}.", engine=engine.name, route=call.protocol.route
        )
        raise BadRequest(message, "model")
    if call.protocol.task != "complete":
        return
    conversation = call.conversation
    has_ids = bool(conversation.prompt_ids)
    if has_ids and not engine.is_foreign:
        message = Message("prompt: the engine '{engine}' takes no token ids.", engine=engine.name)
        raise BadRequest(message, "prompt")
    ignored = {
        "suffix": conversation.suffix,
        "echo": conversation.scores_prompt or (has_ids and call.body.get("echo")),
        "logprobs": call.asks_for_logprobs and not engine.is_foreign,
    }
    refuse_ignored(ignored, engine)


def check_logprobs_size(call: Call, prompt_tokens: int) -> None:
    """Once the prompt has been tokenized, and before it is computed."""
    if not call.conversation.scores_prompt:
        return
    per_token = 1 + call.conversation.options.sampling["top_logprobs"]
    count = prompt_tokens * per_token * (call.choice.count if call.choice else 1)
    if count > MAX_PROMPT_LOGPROBS:
        message = Message(
            "With echo, a prompt's tokens times (logprobs + 1) times the number of choices must "
            "be at most {limit:,}, and it is {count:,}.",
            limit=MAX_PROMPT_LOGPROBS,
            count=count,
        )
        raise TooLarge(message, "logprobs")


def check_logprobs_came(call: Call, engine: Engine, reply: Reply) -> None:
    are_wanted = call.protocol.task == "complete" and call.asks_for_logprobs
    if are_wanted and reply.text() and not reply.logprobs:
        message = Message("logprobs: the engine '{engine}' gave none.", engine=engine.name)
        raise BadRequest(message, "logprobs")
