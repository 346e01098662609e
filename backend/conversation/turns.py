"""A request for a reply, as every protocol is read into it."""

import re
from dataclasses import dataclass, field
from typing import Any, Literal

Json = dict[str, Any]
Role = Literal["system", "developer", "user", "assistant", "tool"]

INSTRUCTION_ROLES = ("system", "developer")
PREVIEW_CHARACTERS = 120
# Agents add these blocks to what a person or a tool said.
REMINDER = re.compile(r"<system-reminder>.*?(?:</system-reminder>|\Z)", re.DOTALL)


@dataclass(slots=True)
class Image:
    # A data URI, or an address that is still to be fetched.
    url: str
    # Its place in the request's body, such as ("messages", 0, "content", 1).
    path: tuple[str | int, ...] = ()


@dataclass(slots=True)
class Document:
    """A file, such as a PDF. The model is given its text."""

    # A data URI. Anything else cannot be read.
    url: str
    name: str = ""
    path: tuple[str | int, ...] = ()


Part = str | Image | Document


@dataclass(slots=True)
class ToolCall:
    id: str
    name: str
    # A JSON object, unless the call is not whole.
    arguments: str
    # False if the reply ended in the middle of it.
    whole: bool = True


@dataclass(slots=True)
class Turn:
    role: Role
    parts: list[Part] = field(default_factory=list)
    reasoning: str = ""
    calls: list[ToolCall] = field(default_factory=list)
    # For a tool's result: the call that it answers.
    call_id: str = ""
    name: str = ""

    @property
    def text(self) -> str:
        if len(self.parts) == 1 and isinstance(self.parts[0], str):  # as nearly all turns are
            return self.parts[0]
        return "\n".join([part for part in self.parts if isinstance(part, str)])

    @property
    def images(self) -> list[Image]:
        return [part for part in self.parts if isinstance(part, Image)]

    @property
    def documents(self) -> list[Document]:
        return [part for part in self.parts if isinstance(part, Document)]

    @property
    def attachments(self) -> list[Image | Document]:
        return [part for part in self.parts if not isinstance(part, str)]

    @property
    def has_attachments(self) -> bool:
        for part in self.parts:  # noqa: SIM110  (a generator takes three times as long)
            if not isinstance(part, str):
                return True
        return False


@dataclass(slots=True)
class Tool:
    name: str
    description: str | None = None
    parameters: Json | None = None
    # A deferred tool can be called, but is not described in the prompt.
    deferred: bool = False
    # Its calls must fit `parameters`.
    strict: bool = False


@dataclass(slots=True)
class Options:
    """What the request says about its reply. None is left to the model's settings."""

    # Under the names that chat completions gives them, such as `temperature`.
    sampling: Json = field(default_factory=dict)
    max_tokens: int | None = None
    stop: list[str] = field(default_factory=list)
    thinking: bool | None = None
    thinking_budget: int | None = None
    effort: str | None = None
    template_variables: Json = field(default_factory=dict)
    # The answer must follow this JSON schema, or this GBNF grammar.
    schema: Json | None = None
    grammar: str | None = None


@dataclass(slots=True)
class Conversation:
    turns: list[Turn] = field(default_factory=list)
    tools: list[Tool] = field(default_factory=list)
    tool_choice: Literal["none", "auto", "required"] = "auto"
    # With `required`: the one tool that must be called.
    chosen_tool: str | None = None
    parallel_calls: bool = True
    # The last turn is the assistant's, and is the beginning of the reply.
    continues: bool = False
    options: Options = field(default_factory=Options)
    # For a prompt with no template: the text that is to follow the reply,
    suffix: str | None = None
    # its token ids, if it came as those,
    prompt_ids: list[int] | None = None
    # and whether its own tokens get logprobs.
    scores_prompt: bool = False

    @property
    def callable_tools(self) -> list[Tool]:
        if self.tool_choice == "none":
            return []
        return self.tools

    @property
    def described_tools(self) -> list[Tool]:
        return [tool for tool in self.callable_tools if not tool.deferred]

    def reveal_tools(self, announced: list[str]) -> None:
        """Describe the deferred tools that were announced, called or chosen.

        They go last, in that order, so that the prompt stays the same up to the newest one.
        """
        deferred = {tool.name: tool for tool in self.tools if tool.deferred}
        if not deferred:
            return
        called = [call.name for turn in self.turns for call in turn.calls]
        self.tools = [tool for tool in self.tools if not tool.deferred]
        wanted = [*announced, *called, self.chosen_tool]
        if self.tool_choice == "required" and not self.tools and deferred.keys().isdisjoint(wanted):
            wanted += deferred
        for name in wanted:
            if name in deferred:
                tool = deferred.pop(name)
                tool.deferred = False
                self.tools.append(tool)
        self.tools += deferred.values()

    def latest(self) -> list[Turn]:
        """What this request adds to its conversation: all after the last reply."""
        for index in range(len(self.turns) - 1, -1, -1):
            if self.turns[index].role == "assistant":
                return self.turns[index + 1 :]
        return self.turns

    def latest_texts(self) -> list[str]:
        return [turn.text for turn in self.latest()]

    def last_said(self) -> str:
        """The last words of the person or of a tool, without what their agent added."""
        for turn in reversed(self.turns):
            if turn.role in ("user", "tool"):
                text = REMINDER.sub("", turn.text)
                if text.strip():
                    return text
        if self.turns:
            return self.turns[-1].text
        return ""

    def preview(self) -> str:
        words = self.last_said().lstrip()[: 4 * PREVIEW_CHARACTERS].split()
        return " ".join(words)[:PREVIEW_CHARACTERS]
