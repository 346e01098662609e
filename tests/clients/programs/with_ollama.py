"""Each call of Ollama's client that is served, and one that is not."""

import json

import ollama


def weather(city: str) -> str:
    """Look up the weather."""
    return f"18 degrees in {city}"


messages = [{"role": "user", "content": "What is the weather in Paris?"}]
first = ollama.chat("scripted", messages, tools=[weather]).message
(call,) = first.tool_calls
result = {"role": "tool", "tool_name": "weather", "content": weather(**call.function.arguments)}
pieces = ollama.chat("scripted", [*messages, first, result], tools=[weather], stream=True)
said = {"thinking": first.thinking, "answer": "".join(one.message.content for one in pieces)}

schema = {"type": "object", "properties": {"ok": {"type": "boolean"}}, "required": ["ok"]}
shaped = ollama.generate("SmolLM2", "Is ice cold?", format=schema | {"additionalProperties": False})
said["keys"] = list(json.loads(shaped.response))
said["image"] = ollama.generate(
    "SmolVLM", "What colour is this?", images=["red.png"], options={"temperature": 0}
).response
said["width"] = len(ollama.embed("MiniLM", ["one", "two"]).embeddings[1])
said["listed"] = [model.model for model in ollama.list().models]
said["loaded"] = [model.model for model in ollama.ps().models]
said["capabilities"] = ollama.show("scripted").capabilities
try:
    ollama.pull("llama3")
except ollama.ResponseError as error:
    said["pull"] = error.error
print(json.dumps(said))
