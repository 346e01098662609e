"""Make each request a `Sequence` that is ready for the model, on threads beside the loop."""

import functools
import logging
import queue
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor

from ... import wire
from ...wire import plans
from ...wire.speech import Transcribe
from ..cache.prefix_cache import PrefixCache
from ..memory.control import Memory
from .embedding import Embedder
from .model import Model
from .prompt_builder import PromptBuilder
from .refusals import ClientLeft, Refused
from .scheduler import Phase
from .sequence import Sequence
from .tokenizing import Tokenizing

PROBE_ID = 0


class Intake:
    def __init__(
        self,
        model: Model,
        config: wire.Config,
        cache: PrefixCache,
        memory: Memory,
        report: wire.Report,
        send: Callable[[wire.Event], None],
    ) -> None:
        # None only wakes the loop.
        self.ready: queue.SimpleQueue[Sequence | None] = queue.SimpleQueue()
        self._send = send
        self._open: dict[int, Sequence] = {}
        self._last_id = self._last_before_clearing = PROBE_ID
        self._threads = ThreadPoolExecutor(config.settings.max_concurrent)
        prompts = None
        window = config.context_length
        if config.generates:
            prompts = self._prompts = PromptBuilder(model, config, cache, memory, report)
        if config.kind == "embedding":
            self._embedder = Embedder(model, config)
            window = self._embedder.max_tokens
        if config.kind == "reranker":
            from .reranking import Reranker  # it imports the engine's server, which takes a second

            self._reranker = Reranker(model, config.context_length)
        self._tokenizing = Tokenizing(model, config.recipe, prompts, window)
        if config.kind == "transcription":
            from ..speech.window import Window  # mlx-audio is slow to import

            self._window = functools.partial(Window, model.whole)

    def receive(self, request: wire.Request) -> None:
        is_ahead = isinstance(request, wire.WorkAhead)
        sequence = Sequence(id=request.id, send=self._pass_on, is_ahead=is_ahead)
        self._open[sequence.id] = sequence
        if isinstance(request, wire.WorkAhead) and request.follows <= self._last_before_clearing:
            sequence.end()
            return
        self._last_id = max(self._last_id, request.id)
        everyone = [one for one in list(self._open.values()) if not one.is_ahead]
        for one in everyone:
            one.summary.had_company |= len(everyone) > 1 and not one.reply_ids
        self._threads.submit(self._prepare, request, sequence)

    @property
    def is_empty(self) -> bool:
        return not self._open

    def cancel(self, request_id: int) -> None:
        if sequence := self._open.get(request_id):
            sequence.end()

    def forbid_work_ahead(self) -> None:
        """On the conversations so far, since the cache is being cleared of them."""
        self._last_before_clearing = self._last_id
        for sequence in list(self._open.values()):
            if sequence.is_ahead:
                sequence.end()

    def _pass_on(self, event: wire.Event) -> None:
        if isinstance(event, wire.Ended):
            del self._open[event.request_id]
        self._send(event)

    def probe(self, request: wire.Request, hear: Callable[[wire.Event], None]) -> None:
        """Its events go to `hear`, and not to the console."""
        self._prepare(request, Sequence(id=PROBE_ID, send=hear))

    def follow(self, sequence_id: int, prompt: plans.Prompt) -> Sequence:
        """On another rank than the first, which gives no replies."""
        sequence = Sequence(id=sequence_id, send=lambda event: None, is_ahead=prompt.is_ahead)
        self._prompts.follow(prompt, sequence)
        return sequence

    def restore_images(self, sequence: Sequence) -> None:
        """For a sequence that was preempted, or that the first rank has built."""
        if sequence.prompt.images and not sequence.image_inputs:
            self._prompts.prepare_images(sequence)

    def _prepare(self, request: wire.Request, sequence: Sequence) -> None:
        sequence.is_being_prepared = True
        try:
            match request:
                case wire.Generate():
                    self._prompts.build(request, sequence)
                case wire.WorkAhead():
                    self._prompts.build_ahead(request, sequence)
                case wire.Tokenize():
                    self._tokenizing.tokenize(request, sequence)
                case wire.Detokenize():
                    self._tokenizing.detokenize(request, sequence)
                case wire.Embed():
                    sequence.texts = self._embedder.prepare(request, sequence)
                case wire.Rerank():
                    sequence.texts = self._reranker.prepare(request, sequence)
                case Transcribe():
                    sequence.texts = self._window(request, sequence)
            if sequence.texts:
                sequence.phase = Phase.POOL
                sequence.send(wire.Accepted(sequence.id, sum(sequence.texts.lengths)))
            self.ready.put(sequence)
        except ClientLeft:
            pass
        except Refused as refused:
            sequence.end(refused.failure)
        except Exception as error:
            logging.exception("A request could not be prepared")
            sequence.end(wire.Fault(str(error)))
        finally:
            sequence.is_being_prepared = False
