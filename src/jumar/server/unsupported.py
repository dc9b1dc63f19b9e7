"""Request fields that would change the answer and that Jumar lacks. Any other unknown field is ignored."""

from collections.abc import Mapping
from typing import Any

from jumar.server.errors import ApiError

_ONLY_TEXT = "Jumar reads only text and images, and writes only text"

# For each field: the reason, and the values that ask for nothing, beside null, false and empty ones.
_UNSUPPORTED: dict[str, tuple[str, tuple[Any, ...]]] = {
    "structural_tag": ("use guided_grammar, which can embed schemas", ()),
    "logits_processors": ("use logit_bias or structured_outputs", ()),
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
_NOTHING: tuple[Any, ...] = (None, False, "", [])


def refuse_unsupported(body: Mapping[str, Any]) -> None:
    for field, (reason, neutral) in _UNSUPPORTED.items():
        value = body.get(field)
        if value in _NOTHING or value in neutral or (field == "best_of" and value == body.get("n")):
            continue
        what = f"this value of {field}" if neutral else field
        raise ApiError(400, f"{what} is not supported: {reason}", field)
