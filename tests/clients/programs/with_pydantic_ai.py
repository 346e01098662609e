"""A typed answer from a model with no call format, and a tool with one that has."""

import json
from typing import Literal

from pydantic import BaseModel
from pydantic_ai import Agent


class Place(BaseModel):
    country: Literal["France", "Japan"]
    is_capital: bool


def weather(city: str) -> str:
    """Look up the weather."""
    return f"18 degrees in {city}"


said = {}
for provider in ("openai", "openai-chat"):
    typed = Agent(f"{provider}:SmolLM2", output_type=Place).run_sync("Where is Paris?")
    called = Agent(f"{provider}:scripted", tools=[weather]).run_sync(
        "What is the weather in Paris?"
    )
    said[provider] = [type(typed.output).__name__, called.output]
print(json.dumps(said))
