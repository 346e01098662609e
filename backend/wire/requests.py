"""A request to the step loop, and the events that answer it."""

from collections.abc import Sequence
from dataclasses import dataclass, field

from .messages import Message

# In a `Grammar`, the rule that stands for its `gbnf`.
GBNF_RULE = "@gbnf"
# In nats. It stands for a token that one model expects and the other rules out.
MOST_KL = 100.0
# A `Tokenize` lists no more tokens than this.
MOST_TOKENIZED = 1_000_000
CANNOT_INFILL = Message("This model's tokenizer has no fill-in-the-middle tokens.")


@dataclass(frozen=True)
class Image:
    # A data URI.
    url: str


@dataclass(frozen=True)
class ToolCall:
    id: str
    name: str
    arguments: str


@dataclass(frozen=True)
class Turn:
    role: str
    content: str | list[str | Image]
    reasoning: str = ""
    calls: list[ToolCall] = field(default_factory=list)
    call_id: str = ""
    name: str = ""


@dataclass(frozen=True)
class ReasoningMarkers:
    open: str
    close: str
    # Whether `open` counts anywhere in a reply, and not only at its start.
    anywhere: bool
    # What a thinking budget writes the first time that it is overrun, and so on.
    closings: list[str]


@dataclass(frozen=True)
class Chat:
    """A conversation that has been fitted to the model's template."""

    turns: list[Turn]
    reasoning: ReasoningMarkers
    # A JSON object: the template's variables, with the tools.
    variables: str = "{}"
    arguments_as_text: bool = False
    # Added to the prompt: the opening of the reasoning, or the beginning of the answer.
    opens_reasoning: str = ""
    begins_answer: str = ""
    thinking_budget: int | None = None
    # Only the engine's parsers know the format of the reply. Otherwise it is sent as generated.
    engine_reads_reply: bool = False
    # The template adds the opening of the assistant's turn.
    opens_reply: bool = True


@dataclass(frozen=True)
class Infill:
    """The reply is to go between these texts."""

    prefix: str
    suffix: str


@dataclass(frozen=True)
class Grammar:
    """In llguidance's Lark syntax. Where it starts depends on how the prompt ends."""

    rules: str
    start: str
    start_in_reasoning: str = ""
    gbnf: str | None = None
    # The control tokens that occur in this text can be written. With None, all can.
    markers: str | None = None
    # It takes any number of calls.
    repeats: bool = False
    # It leaves out limits on values that the grammars before it have.
    structure_only: bool = False


@dataclass(frozen=True)
class Opening:
    # A pattern of the `regex` package. The grammar holds from its group `body`, or else from its end.
    pattern: str
    # It opens a call only if a letter or a digit follows.
    may_be_text: bool = False
    # The pattern of a tool's `name` past the opening, if it can come there.
    later_names: str = ""


def opening_label(number: int, name: str) -> str:
    """What the grammar reads first: which opening was found, and what its group `name` had."""
    return f"{number}:{name}\n"


@dataclass(frozen=True)
class CallForms:
    """For a reply that is free until the model opens a call."""

    openings: list[Opening]
    # The first that compiles is enforced.
    grammars: list[Grammar]
    # The pattern of the tags around a value, if there are any. The closing one has the group `close`.
    value_tags: str
    # The names of the tools whose schemas are enforced too, and of the others.
    strict_tools: list[str]
    other_tools: list[str]


@dataclass(frozen=True)
class Detour:
    """How a reply that was rewound goes on differently. It may not end at once."""

    # The number of its tokens that were kept.
    start: int
    # A run of so many tokens is penalized if the reply has had it. With 0, none is.
    run: int = 0
    # Runs that it is not to write at all.
    avoided: list[list[int]] = field(default_factory=list)
    # Both hold only in the reasoning, since an answer may well repeat that.
    ends_with_reasoning: bool = False
    # Which of the reasoning's `closings` is written first, if any.
    closing: int | None = None


@dataclass(frozen=True)
class Scoring:
    """A reply is decoded as any other, and its logits are looked at on the way."""

    # It has a file of logits for each token. None on the ranks that give no replies.
    folder: str | None
    # Without them, the logits of the model's own reply are saved. With them, the reply is made to
    # be these tokens, and its logits are compared with the saved ones.
    tokens: list[int] | None = None


@dataclass(frozen=True)
class TokenScore:
    # The KL divergence from the saved distribution to this model's, in nats.
    kl: float
    has_same_top: bool


@dataclass(frozen=True)
class Sampling:
    temperature: float = 0
    top_p: float = 1
    top_k: int = 0
    min_p: float = 0
    seed: int = 0
    repetition_penalty: float = 1
    presence_penalty: float = 0
    frequency_penalty: float = 0
    logit_bias: dict[str, float] = field(default_factory=dict)
    logprobs: bool = False
    top_logprobs: int = 0

    @property
    def has_penalties(self) -> bool:
        return bool(self.repetition_penalty != 1 or self.presence_penalty or self.frequency_penalty)


@dataclass(frozen=True)
class Request:
    id: int
    # Nothing that is cached for one key serves another. "" is the console's own, or none.
    key_id: str


@dataclass(frozen=True)
class Generate(Request):
    # A text, or a list of token ids, is the prompt itself, with no template.
    prompt: Chat | Infill | str | list[int]
    # With 0, the prompt is only computed.
    max_tokens: int
    sampling: Sampling = field(default_factory=Sampling)
    # The first that compiles is enforced.
    grammars: list[Grammar] = field(default_factory=list)
    # Report the prompt and its length, and generate nothing.
    render_only: bool = False
    call_forms: CallForms | None = None
    # The start of the reply, if it was rewound or its worker gave way. No event is sent for these tokens.
    written: list[int] = field(default_factory=list)
    detour: Detour | None = None
    scoring: Scoring | None = None
    # Send the logprobs of the prompt's own tokens.
    scores_prompt: bool = False


@dataclass(frozen=True)
class Tokenize(Request):
    prompt: Chat | Infill | str
    # For a text: with those that the tokenizer puts around it, such as a BOS.
    adds_special_tokens: bool = True
    names_tokens: bool = False


@dataclass(frozen=True)
class Detokenize(Request):
    tokens: list[int]


@dataclass(frozen=True)
class WorkAhead(Request):
    """Compute and cache the start of a conversation's next prompt, while there is nothing else to do."""

    # With a made-up last turn. The prompt is certain up to where that has the `placeholder`.
    chat: Chat
    placeholder: str
    # The id of the request whose reply the chat has.
    follows: int


@dataclass(frozen=True)
class Embed(Request):
    inputs: Sequence[str | list[int]]
    # Whether a text that is too long is cut, or refused.
    truncate: bool = True


@dataclass(frozen=True)
class Rerank(Request):
    query: str
    documents: list[str]
    instruction: str | None = None
    # Only so many of each document's tokens are scored.
    document_tokens: int | None = None


@dataclass(frozen=True)
class Cancel:
    request_id: int


# From the worker, in the order in which they come.


@dataclass(frozen=True)
class RequestEvent:
    request_id: int


@dataclass(frozen=True)
class Accepted(RequestEvent):
    prompt_tokens: int


@dataclass(frozen=True)
class Tokenized(RequestEvent):
    tokens: list[int]
    # As the vocabulary spells them, if that was asked for.
    names: list[str] | None
    # The most tokens that the model reads.
    window: int | None


@dataclass(frozen=True)
class Detokenized(RequestEvent):
    """Also for a prompt that came as token ids."""

    text: str


@dataclass(frozen=True)
class Started(RequestEvent):
    # It is longer than the forecast says will fit, and may yet be refused.
    may_not_fit: bool = False


@dataclass(frozen=True)
class Waits(RequestEvent):
    """What holds up its prompt now: nothing, `memory`, a `shorter` prompt, or a `shared` start."""

    reason: str | None
    # The request with that prompt.
    other_id: int | None = None


@dataclass(frozen=True)
class Prefilled(RequestEvent):
    done_tokens: int
    cached_tokens: int


@dataclass(frozen=True)
class Recomputed(RequestEvent):
    """A step towards resuming a reply that was preempted."""


@dataclass(frozen=True)
class Logprob:
    bytes: list[int]
    logprob: float


@dataclass(frozen=True)
class PromptScored(RequestEvent):
    # The position of the first of these tokens. The value of the prompt's very first means nothing.
    start: int
    # For each token: its own, and then its likeliest alternatives.
    logprobs: list[list[Logprob]]


@dataclass(frozen=True)
class Decoded(RequestEvent):
    """One token."""

    text: str
    # The token's own, and then its likeliest alternatives.
    logprobs: list[Logprob] = field(default_factory=list)
    # What the engine's parsers have taken out of the text, if they read the reply.
    reasoning: str = ""
    unread_call: str = ""
    # None if it only has text that was held back.
    token: int | None = None
    # The text of the model's own choice, if the grammar of a call did not allow that.
    replaced: str | None = None


@dataclass(frozen=True)
class Embedded(RequestEvent):
    # By the inputs' indexes. Each is little-endian float32, in base64.
    indexes: list[int]
    vectors: list[str]


@dataclass(frozen=True)
class Reranked(RequestEvent):
    indexes: list[int]
    scores: list[float]


@dataclass(frozen=True)
class TooLong:
    tokens: int
    limit: int
    # The limit is what fits in memory, and not the context window.
    for_memory: bool = False


@dataclass(frozen=True)
class GaveWay:
    """Its worker is being unloaded for another's sake. It can be sent again."""


@dataclass(frozen=True)
class Unusable:
    message: Message
    # The fault is in the form that the reply was to have, not in the prompt.
    of_format: bool = False
    # Or in this field of the request.
    field: str | None = None


@dataclass(frozen=True)
class Fault:
    """An error of the engine's or of ours, and not of the request."""

    message: str


Failure = TooLong | GaveWay | Unusable | Fault


@dataclass
class RequestSummary:
    finish_reason: str | None = None
    failure: Failure | None = None
    stages: dict[str, float] = field(default_factory=dict)
    notes: list[Message] = field(default_factory=list)
    # As the chat template rendered it.
    prompt: str | None = None
    # Set if the output limit was lowered to the room in the context window.
    max_tokens: int | None = None
    # Another request was in the worker before this one had its first token.
    had_company: bool = False
    # How many entries the cache in RAM has dropped since the worker started.
    ram_evictions: int = 0
    # The SSD had its start, but reading that did not fit in memory.
    had_no_room_to_read: bool = False
    images_encoded: int = 0
    # The indexes of the inputs or documents that the model did not read to their end.
    truncated: list[int] = field(default_factory=list)
    # None if the request did not speculate.
    drafted: int | None = None
    accepted: int | None = None
    # The calls that the engine's parser has read, and the text of those that it could not.
    calls: list[ToolCall] = field(default_factory=list)
    unread_calls: str | None = None
    # One for each token that a `Scoring` has forced.
    scores: list[TokenScore] = field(default_factory=list)

    def note(self, note: Message) -> None:
        """It takes the place of an earlier note of the same kind."""
        self.notes = [*(old for old in self.notes if old.id != note.id), note]


@dataclass(frozen=True)
class Ended(RequestEvent):
    summary: RequestSummary
