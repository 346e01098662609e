"""Any protocol's request as a chat request: for the log's pages, search, and replays."""

import json
from typing import Any

ChatMessage = dict[str, Any]

SHARED_FIELDS = (
    "temperature", "top_p", "top_k", "min_p", "seed", "repetition_penalty", "presence_penalty",
    "frequency_penalty", "enable_thinking", "thinking_budget", "stop",
)  # fmt: skip
PREVIEW_CHARACTERS = 120


def text_of(message: ChatMessage) -> str:
    content = message.get("content") or ""
    if isinstance(content, str):
        return content
    return "\n".join(part["text"] for part in content if "text" in part)


def image_url(part: dict[str, Any]) -> str:
    """The address or data URI of an image part, in any protocol's shape."""
    source = part.get("source")
    if source:
        return str(source.get("url") or f"data:{source['media_type']};base64,{source['data']}")
    reference = part["image_url"]
    return str(reference["url"] if isinstance(reference, dict) else reference)


def images_of(message: ChatMessage) -> list[str]:
    content = message.get("content")
    if not isinstance(content, list):
        return []
    return [image_url(part) for part in content if "image_url" in part]


def latest(messages: list[ChatMessage]) -> list[ChatMessage]:
    """What this request adds to its conversation: all after the last reply."""
    replies = [index for index, message in enumerate(messages) if message["role"] == "assistant"]
    return messages[replies[-1] + 1 :] if replies else messages


def preview(messages: list[ChatMessage]) -> str:
    if not messages:
        return ""
    text = text_of(messages[-1])[: 4 * PREVIEW_CHARACTERS]
    return " ".join(text.split())[:PREVIEW_CHARACTERS]


def as_chat(route: str, body: dict[str, Any]) -> dict[str, Any]:
    """`body` has passed its protocol's validation."""
    if route == "chat/completions":
        dropped = ("model", "stream", "stream_options")
        return {name: value for name, value in body.items() if name not in dropped}
    chat = {name: body[name] for name in SHARED_FIELDS if name in body}
    limit = body.get("max_tokens") or body.get("max_output_tokens")
    if limit:
        chat["max_tokens"] = limit
    if route == "responses":
        return chat | _from_responses(body)
    if route.startswith("messages"):
        return chat | _from_anthropic(body)
    texts = body.get("prompt", body.get("input"))
    if not isinstance(texts, list):
        texts = [texts]
    return chat | {"messages": [{"role": "user", "content": text} for text in texts]}


def _content(content: Any) -> Any:
    """Chat's parts if there is an image among them, and otherwise one text."""
    if not isinstance(content, list):
        return content
    parts: list[dict[str, Any]] = []
    for part in content:
        if "image" in part["type"]:
            parts.append({"type": "image_url", "image_url": {"url": image_url(part)}})
        elif "text" in part:
            parts.append({"type": "text", "text": part["text"]})
    if any("image_url" in part for part in parts):
        return parts
    return text_of({"content": parts})


def _call(call_id: str, name: str, arguments: str) -> ChatMessage:
    return {"id": call_id, "type": "function", "function": {"name": name, "arguments": arguments}}


def _result(call_id: str, content: Any) -> list[ChatMessage]:
    """Chat has no place for an image in a tool's result, so it follows as the user's."""
    whole = {"content": _content(content)}
    result = {"role": "tool", "tool_call_id": call_id, "content": text_of(whole)}
    images = [{"type": "image_url", "image_url": {"url": url}} for url in images_of(whole)]
    if not images:
        return [result]
    return [result, {"role": "user", "content": images}]


def _tools(tools: list[ChatMessage], schema_key: str) -> dict[str, Any]:
    functions = [
        {
            "name": t["name"],
            "description": t.get("description", ""),
            "parameters": t.get(schema_key, {}),
        }
        for t in tools
        if t.get("type", "function") in ("function", "custom")
    ]
    if functions:
        return {"tools": [{"type": "function", "function": f} for f in functions]}
    return {}


def _from_anthropic(body: dict[str, Any]) -> dict[str, Any]:
    messages: list[ChatMessage] = []
    if body.get("system"):
        messages.append({"role": "system", "content": _content(body["system"])})
    for message in body["messages"]:
        blocks = message["content"] if isinstance(message["content"], list) else []
        results = [block for block in blocks if block["type"] == "tool_result"]
        for block in results:
            messages += _result(block["tool_use_id"], block.get("content", ""))
        turn = {"role": message["role"], "content": _content(message["content"])}
        for block in blocks:
            if block["type"] == "tool_use":
                arguments = json.dumps(block["input"], ensure_ascii=False)
                turn.setdefault("tool_calls", []).append(
                    _call(block["id"], block["name"], arguments)
                )
            elif block["type"] == "thinking":
                turn["reasoning_content"] = block["thinking"]
        if turn["content"] or not results:
            messages.append(turn)
    chat: dict[str, Any] = {"messages": messages}
    if body.get("stop_sequences"):
        chat["stop"] = body["stop_sequences"]
    return chat | _tools(body.get("tools", []), "input_schema")


def _from_responses(body: dict[str, Any]) -> dict[str, Any]:
    messages: list[ChatMessage] = []
    if body.get("instructions"):
        messages.append({"role": "system", "content": body["instructions"]})
    items = body["input"]
    if isinstance(items, str):
        items = [{"role": "user", "content": items}]
    for item in items:
        kind = item.get("type", "message")
        if kind == "message":
            messages.append({"role": item["role"], "content": _content(item["content"])})
        elif kind == "function_call":
            if not messages or messages[-1]["role"] != "assistant":
                messages.append({"role": "assistant", "content": ""})
            call = _call(item["call_id"], item["name"], item["arguments"])
            messages[-1].setdefault("tool_calls", []).append(call)
        elif kind == "function_call_output":
            messages += _result(item["call_id"], item["output"])
    return {"messages": messages, **_tools(body.get("tools", []), "parameters")}
