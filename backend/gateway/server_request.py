"""A request as the route and the body that a server takes. A conversation is one chat completion."""

from ..conversation import chat_form
from ..conversation.turns import Json
from ..engines.registry import Engine
from ..protocols.rerank import documents_of
from ..wire.messages import Message
from .asked import Asked

STREAMED = {"stream": True, "stream_options": {"include_usage": True}}
ONE_TOKEN = Message("The engine was asked for one token, which was left out of the reply.")


def build(asked: Asked, engine: Engine) -> tuple[str, Json]:
    given = asked.call.body
    task = asked.call.protocol.task
    options = asked.conversation.options
    if task == "embed":
        body = {"input": given["input"]}
        if "encoding_format" in given and "dimensions" not in given:
            body["encoding_format"] = given["encoding_format"]
        return "embeddings", body
    if task == "rank":
        # Texts alone: the engine would open a path that an object names as its image.
        body = {"query": given["query"], "documents": documents_of(given)}
        if given.get("instruction", "").strip():
            body["instruction"] = given["instruction"]
        return "rerank", body
    # A server shows a prompt's length only in a reply.
    max_tokens = 1 if task == "count" else asked.max_tokens
    if max_tokens == 0:  # which some servers take for no limit
        max_tokens = 1
        asked.notes.append(ONE_TOKEN)
    body = asked.sampling | STREAMED
    if max_tokens:
        body["max_tokens"] = max_tokens
    if engine.is_attached and "repetition_penalty" in body:
        body["repeat_penalty"] = body["repetition_penalty"]  # llama-server's and LM Studio's name
    if body.get("min_p") and not engine.is_foreign:
        asked.notes.append(Message("The engine {engine} may ignore min_p.", engine=engine.name))
    if options.grammar:
        body["grammar"] = options.grammar
    elif options.schema is not None:
        body["response_format"] = chat_form.response_format(options.schema)
    if task == "complete":
        if asked.call.asks_for_logprobs:
            body["logprobs"] = body.pop("top_logprobs", 0)
        elif not body.get("logprobs"):
            body.pop("logprobs", None)  # here it is a number, and a server may read false as 0
        prompt = asked.conversation.prompt_ids or asked.conversation.turns[0].text
        return "completions", body | {"prompt": prompt}
    fitted = asked.fitted(asked.conversation)
    body["messages"] = chat_form.messages(fitted.turns)
    if fitted.tools:
        body["tools"] = [chat_form.requested_tool(tool) for tool in fitted.tools]
        body |= chat_form.tool_options(asked.conversation)
    return "chat/completions", body | _thinking(asked, engine)


def _thinking(asked: Asked, engine: Engine) -> Json:
    decided = asked.thinking
    variables = dict(decided.variables)
    fields: Json = {}
    if isinstance(effort := variables.get("reasoning_effort"), str):
        fields["reasoning_effort"] = effort
    if decided.budget is not None:
        fields["thinking_budget"] = decided.budget
    if engine.is_foreign:
        if decided.enabled is not None:
            fields["enable_thinking"] = variables["enable_thinking"] = decided.enabled
        return fields | {"chat_template_kwargs": variables} if variables else fields
    # mlx-vlm takes no word for a no, and an effort alone for a yes.
    fields["enable_thinking"] = decided.is_expected
    fields["context_management"] = []  # or it summarises a long chat
    if variables.keys() - {"reasoning_effort"}:
        fields["chat_template_kwargs"] = variables
        asked.notes.append(
            Message("The engine {engine} may ignore the template's variables.", engine=engine.name)
        )
    return fields
