"""Make a request to generate into a prompt, with its sampler and the writer of its reply."""

import contextlib
import json
import math
import threading
from dataclasses import replace

from ... import wire
from ...wire import plans
from ...wire.messages import Message
from ...wire.texts import without_quote_marks
from ..cache.prefix_cache import PrefixCache
from ..memory.control import Memory
from ..memory.images import PEAK_BYTES_PER_PIXEL, ImageCost, ImageCosts
from . import control_tokens, engine_parsers
from .constraint import Constraint
from .detokenize import Detokenizer, EngineDetokenizer, Vocabulary
from .infill import Infiller
from .inputs import Inputs
from .model import Model
from .prompt_scores import PromptScorer
from .refusals import Refused, unusable
from .reply_writer import ReplyWriter
from .sampler_builder import SamplerBuilder
from .sequence import Sequence
from .templates import Rendered, Template, images_of
from .token_windows import WINDOW, TooManyTokens

# Beside images, a processor tokenizes the whole prompt in one piece.
PROCESSOR_BYTES_PER_CHARACTER = 200


class PromptBuilder:
    def __init__(
        self,
        model: Model,
        config: wire.Config,
        cache: PrefixCache,
        memory: Memory,
        report: wire.Report,
    ) -> None:
        self._model = model
        self._context_length = config.context_length
        self._cache = cache
        self._memory = memory
        self._template = Template(model)
        self._inputs = Inputs(model, config)
        self._vocabulary = Vocabulary(model.tokenizer)
        self._samplers = SamplerBuilder(model, self._vocabulary, self._inputs.stop_tokens)
        opening, _ = self._inputs.around("")
        self._infiller = Infiller(model.tokenizer, opening, self._vocabulary.has_prefix_space)
        self._never_text = control_tokens.never_text(model.tokenizer)
        text_config = getattr(model.config, "text_config", None) or model.config
        self._logits_per_token = getattr(text_config, "vocab_size", 0) or len(model.tokenizer)
        self._image_costs = ImageCosts()
        # Decoded images are large, so one prompt's are prepared at a time.
        self._images_lock = threading.Lock()
        self._format = engine_parsers.format_of(model.processor, model.tokenizer, model.config)
        report.facts.tools = self._format
        report.control_tokens.extend(self._inputs.control_tokens)

    def build(self, request: wire.Generate, sequence: Sequence) -> None:
        """Raises `Refused`. A request that is only to be rendered ends here."""
        sequence.reply_ids = request.written  # from the start, since its stages were counted before
        chat = request.prompt if isinstance(request.prompt, wire.Chat) else None
        rendered = self._render(request.prompt)
        sequence.end_stage("prepare")
        images = images_of(chat) if chat else []
        try:
            most = self._inputs.most_tokens
            ids = self._tokenize(request, sequence, rendered.text, most, request.render_only)
            sequence.prompt_tokens = len(ids)
        except TooManyTokens as error:  # it is too long to run, and is only counted
            ids = []
            sequence.prompt_tokens = error.count
        sequence.end_stage("tokenize")
        if not request.render_only:
            self._check_length(request, sequence)
        sequence.send(wire.Accepted(sequence.id, sequence.prompt_tokens))
        if isinstance(request.prompt, list):
            sequence.send(wire.Detokenized(sequence.id, rendered.text))
        sequence.summary.prompt = without_quote_marks(rendered.text)
        constraint = self._samplers.constraint(request, sequence, rendered.opens_reasoning)
        if request.render_only:
            sequence.end()
            return
        prompt = plans.Prompt(
            ids,
            request.key_id,
            sequence.max_tokens,
            request.sampling,
            self._reasoning(chat, rendered) if chat else None,
            chat.thinking_budget if chat else None,
            request.detour,
            has_grammar=bool(constraint or request.call_forms),
            passing_tokens=len(self._inputs.of_piece(rendered.passing_text)),
            ends_with_user=bool(chat and chat.turns[-1].role == "user"),
            text=rendered.text if images else "",
            images=images,
            written=request.written,
            scoring=request.scoring,
            scored_tokens=0 if request.scores_prompt and not request.written else None,
            end_tokens=self._end_tokens(request.prompt),
        )
        self._assign(prompt, sequence, constraint, request.call_forms)
        sequence.writer = self._writer(chat, rendered)
        if prompt.scored_tokens is not None:
            self._score_prompt(sequence, self._spelled(request.prompt, ids))
        sequence.end_stage("prepare")
        sequence.replay()
        if not images:  # which the model may yet refuse
            sequence.send(wire.Started(sequence.id, sequence.may_not_fit))

    def tokens_of(self, request: wire.Tokenize, sequence: Sequence) -> list[int]:
        """Those that `build` would give the model. Raises `TooManyTokens`."""
        text = self._render(request.prompt).text
        return self._tokenize(request, sequence, text, wire.MOST_TOKENIZED)

    def build_ahead(self, request: wire.WorkAhead, sequence: Sequence) -> None:
        text = self._template.render(request.chat, finds_passing_text=False).text
        certain, placeholder, _ = text.partition(request.placeholder)
        ids = []
        if placeholder and self._cache.layout:
            with contextlib.suppress(TooManyTokens):
                inputs = self._inputs
                ids = inputs.of_text(
                    certain,
                    inputs.template_is_whole,
                    inputs.most_tokens,
                    request.key_id,
                    sequence.check_client,
                )
        # The last tokens may merge with the text that comes. The very last is never computed.
        ids = ids[:-1]
        if not ids or len(ids) >= (self._context_length or math.inf):
            raise Refused(wire.GaveWay())
        self._assign(plans.Prompt(ids, request.key_id, is_ahead=True), sequence)

    def follow(self, prompt: plans.Prompt, sequence: Sequence) -> None:
        """On another rank than the first, for a prompt that the first has built."""
        if prompt.scoring:
            prompt = replace(prompt, scoring=replace(prompt.scoring, folder=None))
        self._assign(prompt, sequence)
        if prompt.scored_tokens is not None:
            self._score_prompt(sequence, spelled=None)
        sequence.replay()

    def prepare_images(self, sequence: Sequence) -> None:
        prompt = sequence.prompt
        _, sequence.image_inputs = self._inputs.with_images(
            prompt.text, prompt.images, lambda: None, sequence.summary.note
        )

    def _assign(
        self,
        prompt: plans.Prompt,
        sequence: Sequence,
        constraint: Constraint | None = None,
        call_forms: wire.CallForms | None = None,
    ) -> None:
        sequence.prompt = prompt
        sequence.prompt_tokens = len(prompt.ids)
        sequence.max_tokens = prompt.max_tokens
        sequence.stop_tokens = self._inputs.stop_tokens.union(prompt.end_tokens)
        sequence.sampler = self._samplers.sampler(sequence, constraint, call_forms)

    def _render(self, prompt: wire.Chat | wire.Infill | str | list[int]) -> Rendered:
        match prompt:
            case wire.Chat():
                layout = self._cache.layout
                return self._template.render(prompt, bool(layout and layout.needs_checkpoints))
            case wire.Infill():
                if self._infiller.form is None:
                    raise unusable(wire.CANNOT_INFILL, "suffix")
                return Rendered(self._infiller.text(prompt))
            case list():
                with self._model.tokenizer_lock:
                    return Rendered(self._vocabulary.decode(prompt))
        return Rendered(prompt)

    def _tokenize(
        self,
        request: wire.Generate | wire.Tokenize,
        sequence: Sequence,
        text: str,
        most: float,
        only_counts: bool = False,
    ) -> list[int]:
        """`text` is the rendered prompt. A long one over `most` tokens raises `TooManyTokens`."""
        prompt = request.prompt

        def encode(text: str, is_whole: bool = True) -> list[int]:
            return self._inputs.of_text(text, is_whole, most, request.key_id, sequence.check_client)

        try:
            match prompt:
                case list():
                    return prompt
                case wire.Infill():
                    return self._infiller.ids(prompt, encode)
                case wire.Chat() if images := images_of(prompt):
                    return self._tokenize_with_images(sequence, text, images, only_counts)
                case wire.Chat():
                    return encode(text, self._inputs.template_is_whole)
            is_bare = isinstance(request, wire.Tokenize) and not request.adds_special_tokens
            return encode(text, is_bare)
        except (ValueError, IndexError, OSError) as error:
            refusal = Message("The model cannot read this input: {error}", error=error)
            raise unusable(refusal) from error

    def _tokenize_with_images(
        self, sequence: Sequence, text: str, images: list[str], only_counts: bool
    ) -> list[int]:
        with self._images_lock:
            self._make_room_for_images(sequence, text, images, only_counts)
            self._inputs.check_length(text, images, only_counts, sequence.check_client)
            ids, sequence.image_inputs = self._inputs.with_images(
                text, images, sequence.check_client, sequence.summary.note
            )
        return ids

    def _end_tokens(self, prompt: object) -> list[int]:
        """Families end a middle in many ways: with padding, or with the start of another file."""
        if not isinstance(prompt, wire.Infill):
            return []
        return sorted(self._never_text | self._infiller.own_tokens())

    def _spelled(self, prompt: object, ids: list[int]) -> list[bytes]:
        """Each token's part of the prompt's text. Those that the tokenizer has added have none."""
        with self._model.tokenizer_lock:
            if not isinstance(prompt, str):
                return self._vocabulary.spell_text(ids)
            before, after = self._inputs.around(prompt)
            own = self._vocabulary.spell_text(ids[len(before) : len(ids) - len(after)], prompt)
        return [b""] * len(before) + own + [b""] * len(after)

    def _score_prompt(self, sequence: Sequence, spelled: list[bytes] | None) -> None:
        def tell(start: int, logprobs: list[list[wire.Logprob]]) -> None:
            sequence.send(wire.PromptScored(sequence.id, start, logprobs))

        sequence.prompt_scorer = PromptScorer(
            sequence.prompt, self._vocabulary, self._logits_per_token, spelled, tell
        )

    def _make_room_for_images(
        self, sequence: Sequence, text: str, images: list[str], only_counts: bool
    ) -> None:
        allowance = self._memory.limits.allowance
        if allowance is None:
            return

        def try_alone(url: str, pixels: int) -> ImageCost:
            if self._memory.shortfall(sequence, PEAK_BYTES_PER_PIXEL * pixels):
                raise unusable(
                    Message(
                        "An image of {pixels:,} pixels does not fit in the memory limit. Make it "
                        "smaller, or raise memory_limit_gb.",
                        pixels=pixels,
                    )
                )
            return self._inputs.cost_of(url, sequence.check_client)

        cost = self._image_costs.of(images, try_alone)
        size = cost.bytes
        if len(text) > WINDOW and not only_counts:
            size += PROCESSOR_BYTES_PER_CHARACTER * len(text)
        excess = self._memory.shortfall(sequence, size)
        if excess:
            tokens = self._inputs.count(text) + cost.tokens
            fitting = tokens - 1 - int(cost.tokens * min(1, excess / cost.bytes))
            raise Refused(wire.TooLong(tokens, min(fitting, allowance.longest), for_memory=True))

    def _check_length(self, request: wire.Generate, sequence: Sequence) -> None:
        """Sets the output limit, which the context window may lower."""
        tokens = sequence.prompt_tokens
        window = self._context_length
        allowance = self._memory.limits.allowance
        if not tokens:
            raise unusable(Message("The prompt has no tokens."))
        if window and tokens >= window:
            raise Refused(wire.TooLong(tokens, window))
        if allowance and tokens >= allowance.refused_from and not request.written:
            raise Refused(wire.TooLong(tokens, allowance.longest, for_memory=True))
        sequence.may_not_fit = bool(allowance and tokens > allowance.longest)
        sequence.max_tokens = request.max_tokens
        if window and tokens + request.max_tokens > window:
            sequence.max_tokens = sequence.summary.max_tokens = window - tokens

    def _reasoning(self, chat: wire.Chat, rendered: Rendered) -> plans.Reasoning:
        closings = [self._inputs.of_piece(text) for text in chat.reasoning.closings]
        return plans.Reasoning(chat.reasoning, closings, rendered.opens_reasoning)

    def _writer(self, chat: wire.Chat | None, rendered: Rendered) -> ReplyWriter:
        model = self._model
        detokenizer: Detokenizer | EngineDetokenizer
        if self._vocabulary.spelling:
            continues_text = chat is None or bool(chat.begins_answer)
            detokenizer = Detokenizer(self._vocabulary, continues_text)
        else:
            detokenizer = EngineDetokenizer(model.processor, model.tokenizer)
        if chat is None:
            return ReplyWriter(detokenizer, scores_end=True)
        opening = chat.reasoning.open if rendered.opens_reasoning else ""
        if not chat.engine_reads_reply:
            return ReplyWriter(detokenizer, opening)
        tools = json.loads(chat.variables).get("tools")
        reader = engine_parsers.EngineReader(model.processor, self._format, rendered.text, tools)
        return ReplyWriter(detokenizer, "" if self._format.own_reasoning else opening, reader)
