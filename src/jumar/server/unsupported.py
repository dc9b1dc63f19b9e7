"""Request fields that would change the answer and that Jumar lacks. Any other unknown field is ignored."""

from collections.abc import Mapping
from typing import Any

from jumar.server.errors import ApiError

_NO_CONSTRAINTS = "Jumar does not constrain its output"
_ONLY_TEXT = "Jumar reads and writes only text"

# For each field: the reason, and the values that ask for nothing, beside null, false and empty ones.
_UNSUPPORTED: dict[str, tuple[str, tuple[Any, ...]]] = {
    "response_format": (_NO_CONSTRAINTS, ({"type": "text"},)),
    "structured_outputs": (_NO_CONSTRAINTS, ()),
    "structural_tag": (_NO_CONSTRAINTS, ()),
    "guided_json": (_NO_CONSTRAINTS, ()),
    "guided_regex": (_NO_CONSTRAINTS, ()),
    "guided_choice": (_NO_CONSTRAINTS, ()),
    "guided_grammar": (_NO_CONSTRAINTS, ()),
    "guided_whitespace_pattern": (_NO_CONSTRAINTS, ()),
    "guided_decoding_backend": (_NO_CONSTRAINTS, ()),
    "allowed_token_ids": ("use logit_bias", ()),
    "bad_words": ("use logit_bias", ()),
    "logits_processors": ("use logit_bias", ()),
    "function_call": ("use tool_choice", ("none", "auto")),
    "functions": ("use tools", ()),
    "web_search_options": ("Jumar runs no tools", ()),
    "best_of": ("ask for n answers with logprobs, and choose", (1,)),
    "use_beam_search": ("Jumar only samples", ()),
    "suffix": ("write the model's fill-in-the-middle tokens into the prompt", ()),
    "truncate_prompt_tokens": ("cut the prompt with /tokenize", ()),
    "modalities": (_ONLY_TEXT, (["text"],)),
    "audio": (_ONLY_TEXT, ()),
    "prompt_embeds": (_ONLY_TEXT, ()),
    "kv_transfer_params": ("Jumar shares no caches with other servers", ()),
}
# An empty object is not among these: as a schema, it asks for any JSON.
_NOTHING: tuple[Any, ...] = (None, False, "", [])


def refuse_unsupported(body: Mapping[str, Any]) -> None:
    for field, (reason, neutral) in _UNSUPPORTED.items():
        value = body.get(field)
        if value in _NOTHING or value in neutral or (field == "best_of" and value == body.get("n")):
            continue
        what = f"this value of {field}" if neutral else field
        raise ApiError(400, f"{what} is not supported: {reason}", field)
