"""POST /tokenize and /detokenize. Their work is done in threads."""

from functools import partial

from fastapi import APIRouter, Response
from pydantic_core import to_json

from jumar.config.declarations import brief
from jumar.errors import RequestError
from jumar.server.bodies import JsonResponse, StrictRoute
from jumar.server.openai.schemas import DetokenizeBody, TokenizeBody
from jumar.server.served import MAX_CHARACTERS, Served, ServedModel, fields_named

router = APIRouter(route_class=StrictRoute)


@router.post("/tokenize")
async def tokenize(body: TokenizeBody, served: Served) -> Response:
    """The tokens of a prompt or a conversation, as the generating routes would make them."""
    return await served.readers.run(body.messages, partial(_tokenize, body, served))


def _tokenize(body: TokenizeBody, served: ServedModel) -> Response:
    served.check_name(body.model)
    if (body.prompt is None) == (body.messages is None):
        raise RequestError("give either prompt or messages", "prompt")
    is_chat = body.prompt is None
    with fields_named({"prompt": "messages"} if is_chat else {}):
        tokenizer = served.inputs.require_tokenizer()
        text, images = body.render(body.messages, served) if body.prompt is None else (body.prompt, [])
        special = not is_chat if body.add_special_tokens is None else body.add_special_tokens
        tokens = served.tokenize(text, special, images, body.mm_processor_kwargs)
    names = [tokenizer.backend.id_to_token(token) for token in tokens] if body.return_token_strs else None
    context = served.inputs.max_model_len
    content = {"count": len(tokens), "max_model_len": context, "tokens": tokens, "token_strs": names}
    return Response(to_json(content), media_type="application/json")  # holds the GIL less long than `json`


@router.post("/detokenize")
def detokenize(body: DetokenizeBody, served: Served) -> Response:
    """The text of token ids, by default with special tokens."""
    served.check_name(body.model)
    with fields_named({"prompt": "tokens"}):
        tokenizer = served.inputs.require_tokenizer()
    if len(body.tokens) > MAX_CHARACTERS:
        raise RequestError(f"tokens has more than {MAX_CHARACTERS} items; split it", "tokens")
    size = max(served.engine.model.vocab_size, tokenizer.vocab_size)
    if (largest := max(body.tokens, default=0)) >= size:
        raise RequestError(f"tokens holds {brief(largest)}, but the vocabulary is 0 to {size - 1}", "tokens")
    return JsonResponse(
        {"prompt": tokenizer.decode(body.tokens, skip_special_tokens=body.skip_special_tokens)}
    )
