"""Score documents with the engine's reranker, and say which did not fit whole."""

from mlx_vlm.reranker import RerankerKind, reranker_kind
from mlx_vlm.server import reranking

from ... import wire
from ...wire.messages import Message
from .locks import hand_over
from .model import Model
from .refusals import Refused
from .sequence import Sequence
from .text_batches import TextBatches

# A text is cut to this many characters for each token that fits, before it is tokenized.
CHARACTERS_PER_TOKEN = 32
# A language model gets one document at a time: padded rows need a mask of their length squared.
CROSS_ENCODER_BATCH = 8
LISTED_IN_NOTE = 20


class Reranker:
    def __init__(self, model: Model, context_length: int | None) -> None:
        self._model = model
        if context_length:  # the engine reads its limit from here
            reranking.DEFAULT_MAX_LENGTH = min(reranking.DEFAULT_MAX_LENGTH, context_length)
        self._limit: int = reranking.DEFAULT_MAX_LENGTH
        self._is_cross_encoder = reranker_kind(model.config) == RerankerKind.SEQUENCE_CLASSIFIER
        if self._is_cross_encoder:
            self._limit = reranking._sequence_max_length(model.config, model.tokenizer)

    def prepare(self, request: wire.Rerank, sequence: Sequence) -> TextBatches:
        model = self._model
        most_characters = CHARACTERS_PER_TOKEN * self._limit
        query = request.query[:most_characters]
        instruction = request.instruction and request.instruction[:most_characters]
        documents = [text[:most_characters] if text.strip() else "" for text in request.documents]
        lengths = []
        with model.tokenizer_lock:
            query_tokens = self._tokens(query, instruction, "")
            if query_tokens >= self._limit:
                raise Refused(wire.TooLong(query_tokens, self._limit))
            for index, document in enumerate(documents):
                sequence.check_client()
                if request.document_tokens:
                    documents[index] = self._start_of(document, request.document_tokens)
                tokens = self._tokens(query, instruction, documents[index])
                if tokens > self._limit or len(request.documents[index]) > most_characters:
                    sequence.summary.truncated.append(index)
                lengths.append(min(tokens, self._limit))
                if index % 100 == 99:
                    hand_over(model.tokenizer_lock)
        self._note_truncation(sequence.summary)

        def score(indexes: list[int]) -> wire.Reranked:
            items = [reranking.RerankItem(documents[index]) for index in indexes]
            loaded = (model.whole, model.processor, model.config)
            with model.tokenizer_lock:
                scores, _ = reranking.score_documents(
                    *loaded, reranking.RerankItem(query), items, instruction
                )
            return wire.Reranked(sequence.id, indexes, scores)

        most_rows = CROSS_ENCODER_BATCH if self._is_cross_encoder else 1
        return TextBatches(lengths, model.config, score, most_rows)

    def _start_of(self, document: str, most_tokens: int) -> str:
        encoded = self._model.tokenizer(
            document, add_special_tokens=False, return_offsets_mapping=True, verbose=False
        )
        spans = encoded["offset_mapping"]
        if len(spans) <= most_tokens:
            return document
        return document[: spans[most_tokens - 1][1]]

    def _tokens(self, query: str, instruction: str | None, document: str) -> int:
        tokenizer = self._model.tokenizer
        if self._is_cross_encoder:
            return len(tokenizer([query], [document])["input_ids"][0])
        instruction = instruction or reranking.DEFAULT_INSTRUCTION
        body = f"<Instruct>: {instruction}\n<Query>: {query}\n<Document>: {document}"
        pieces = (reranking.TEXT_PREFIX, body, reranking.TEXT_SUFFIX)
        return sum(len(tokenizer.encode(piece, add_special_tokens=False)) for piece in pieces)

    def _note_truncation(self, summary: wire.RequestSummary) -> None:
        if summary.truncated:
            summary.note(
                Message(
                    "Documents that were scored on their start alone, since the model reads "
                    "{limit:,} tokens with the query: {count:,}. Their first indexes: {indexes}.",
                    limit=self._limit,
                    count=len(summary.truncated),
                    indexes=summary.truncated[:LISTED_IN_NOTE],
                )
            )
