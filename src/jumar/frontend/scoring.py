"""How well documents match queries: by a cross-encoder's one label, or by the cosine of two embeddings."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, TypeVar

import numpy as np

from jumar.config.declarations import brief, normalize_fields, option
from jumar.config.model import ModelConfig
from jumar.config.pooling import PoolingParams
from jumar.errors import RequestError
from jumar.frontend.chat.template import ChatTemplate
from jumar.frontend.inputs import CheckedRequest, InputProcessor
from jumar.frontend.outputs import OutputAssembler
from jumar.frontend.pairs import CountedText, PairEncoder, enough_of
from jumar.frontend.pooling import PoolingInputs
from jumar.frontend.truncation import Truncation

_DOCUMENT_PROMPTS = "document", "passage", "corpus"
_CUTS_THE_PROMPT = (
    "this pair cannot be cut, as it has the reranker's prompt written into its texts; send the bare query and "
    "document, and the prompt is written around what is kept"
)

_Item = TypeVar("_Item")


@dataclass(kw_only=True, slots=True)
class ScoreSettings:
    """What scoring takes beside `PoolingParams`."""

    instruction: str | None = option(None, "The task, for the model's template or else before each query.")
    max_tokens_per_query: int | None = option(None, "Cut each query to this; 0 does not.", at_least=0)
    max_tokens_per_doc: int | None = option(None, "Cut each document to this; 0 does not.", at_least=0)

    def __post_init__(self) -> None:
        normalize_fields(self, RequestError)


class PairScore(NamedTuple):
    score: float
    parts: Sequence[OutputAssembler]
    """The finished requests that it comes from."""


class Scoring:
    """One call's pairs: one query with each document, or as many queries as documents.

    Making it is cheap, and `check` does the tokenizing. Errors name the field `queries` or `documents`.
    """

    def __init__(self, inputs: InputProcessor, model: ModelConfig, queries: Any, documents: Any) -> None:
        inputs.require_task("classify", "embed")
        assert model.pooling
        self._reads_pairs = model.pooling.task == "classify"
        if self._reads_pairs and model.pooling.out_features != 1:
            raise RequestError(
                f"scoring needs a model with one label, but {model.name} has {model.pooling.out_features}; "
                "use classify, or choose a reranker"
            )
        self._inputs, self._pooling = inputs, PoolingInputs(inputs, model, model.pooling.task)
        self._queries, self.documents = _texts(queries, "queries"), _texts(documents, "documents")
        if len(self._queries) not in (1, len(self.documents)):
            raise RequestError(
                f"got {len(self._queries)} queries for {len(self.documents)} documents; give one query for all, "
                "or one each",
                "queries",
            )

    def __len__(self) -> int:
        """How many requests the engine will get."""
        return len(self.documents) + (0 if self._reads_pairs else len(self._queries))

    def repeated_characters(self, instruction: str | None) -> int:
        """The length of what is given once, and tokenized for each of the documents or queries."""
        shared = len(self._queries[0]) if self._reads_pairs and len(self._queries) == 1 else 0
        readers = self.documents if self._reads_pairs else self._queries
        return (shared + len(instruction or "")) * len(readers)

    def check(
        self, params: PoolingParams, settings: ScoreSettings, template: ChatTemplate | None = None
    ) -> list[CheckedRequest]:
        if not isinstance(params, PoolingParams):
            raise RequestError(f"expected PoolingParams, got {brief(params)}", "pooling_params")
        if settings.instruction:
            self._check_instruction(settings.instruction)
        queries = self._cut(self._queries, settings.max_tokens_per_query)
        documents = self._cut(self.documents, settings.max_tokens_per_doc)
        if self._reads_pairs:
            encoder = PairEncoder(
                self._inputs.require_tokenizer(), self._pooling.pooling, template, settings.instruction
            )
            pairs = _paired(queries, documents)
            for given, cut in zip(_paired(self._queries, self.documents), pairs, strict=True):
                if encoder.is_written(given[0]) and cut != given:
                    raise RequestError(_CUTS_THE_PROMPT, "documents")
            return [self._check_pair(encoder, *pair, params) for pair in pairs]
        if settings.instruction is None:
            requests = self._check_texts(queries, params, ("query",))
        else:
            requests = list(self._pooling.check_all(queries, params, lead=settings.instruction))
        return requests + self._check_texts(documents, params, _DOCUMENT_PROMPTS)

    def scores(self, results: Sequence[OutputAssembler]) -> list[PairScore]:
        """From the results of what `check` gave, in that order."""
        if self._reads_pairs:
            return [PairScore(float(_values(result)[0]), (result,)) for result in results]
        pairs = _paired(results[: len(self._queries)], results[len(self._queries) :])
        return [PairScore(_cosine(*map(_values, pair)), pair) for pair in pairs]

    def _check_instruction(self, instruction: str) -> None:
        """Truncation tokenizes it whole many times over, and would leave nothing of an embedder's query."""
        context = self._inputs.max_model_len
        if len(CountedText(self._inputs.require_tokenizer(), instruction, context)) > context:
            raise RequestError(
                f"the instruction alone is longer than the model's context of {context} tokens; shorten it",
                "instruction",
            )

    def _cut(self, texts: list[str], count: int | None) -> list[str]:
        if not count:
            return texts
        tokenizer = self._inputs.require_tokenizer()
        count = min(count, self._inputs.max_model_len + 1)  # enough to be refused as too long
        return [CountedText(tokenizer, text, count).cut(count) for text in texts]

    def _check_texts(
        self, texts: list[str], params: PoolingParams, names: Sequence[str]
    ) -> list[CheckedRequest]:
        prompts = self._pooling.pooling.prompts
        name = params.prompt_name or next((name for name in names if prompts.get(name)), None)
        return list(self._pooling.check_all(texts, replace(params, prompt_name=name)))

    def _check_pair(
        self, encoder: PairEncoder, query: str, document: str, params: PoolingParams
    ) -> CheckedRequest:
        tokenizer, context = self._inputs.require_tokenizer(), self._inputs.max_model_len
        asked = params.truncate_prompt_tokens
        limit = Truncation.of(asked, params.truncation_side, context).limit if asked else context
        if asked and not encoder.is_written(query):
            pair = encoder.encode_within(query, document, limit, params.truncation_side)
            if len(pair.token_ids) > limit:
                raise RequestError(
                    f"what surrounds the two texts takes {len(pair.token_ids)} tokens, more than the {limit} of "
                    "truncate_prompt_tokens; raise it",
                    "truncate_prompt_tokens",
                )
        else:
            pair = encoder.encode(*(enough_of(tokenizer, text, context) for text in (query, document)))
            if asked and len(pair.token_ids) > limit:
                raise RequestError(_CUTS_THE_PROMPT, "documents")
        checked = self._pooling.check(pair.token_ids, params)
        assert checked.pooling
        return replace(checked, pooling=replace(checked.pooling, second_text=pair.second_text))


def _texts(given: Any, field: str) -> list[str]:
    texts = [given] if isinstance(given, str) else given
    if not (isinstance(texts, list | tuple) and texts and all(isinstance(text, str) for text in texts)):
        raise RequestError(f"expected a string or a list of at least one, got {brief(given)}", field)
    return list(texts)


def _paired(queries: Sequence[_Item], documents: Sequence[_Item]) -> list[tuple[_Item, _Item]]:
    return list(zip(list(queries) * (len(documents) // len(queries)), documents, strict=True))


def _values(result: OutputAssembler) -> Any:
    return np.asarray(result.pooled, np.float64)


def _cosine(first: Any, second: Any) -> float:
    return float(
        (first * second).sum() / max(np.sqrt((first * first).sum() * (second * second).sum()), 1e-24)
    )
