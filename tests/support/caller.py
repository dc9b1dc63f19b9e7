"""A checkpoint that thinks, calls two tools and reports their results, word for word."""

import json
from itertools import pairwise

import torch
from safetensors.torch import load_file, save_file
from tokenizers.pre_tokenizers import ByteLevel

from tests.support.checkpoints import save_tiny

THOUGHT = "Two cities, two calls."
REMARK = "One moment."
CITIES = ["Paris", "Zürich"]
REPORT = "It is mild in both."

# All are special tokens, which the detokenizer would skip.
MARKERS = ["<|asked|>", "<|informed|>", "<think>", "</think>", "<tool_call>", "</tool_call>"]
# Each token has one successor, so the markers between the two calls are spelled out.
SCRIPTS = [
    [
        *("<|asked|>", "<think>", "\nTwo cities, ", "two calls.\n", "</think>", "\n\nOne moment.\n"),
        *("<tool_call>", '\n{"name": "wea', 'ther", "arguments": {"ci', 'ty": "Pa'),
        *(
            'ris"}}\n</tool_call>\n<tool',
            '_call>\n{"name": "weather", "arguments": {"city": "Zü',
            'rich"}}\n',
        ),
        *("</tool_call>", "<|im_end|>"),
    ],
    ["<|informed|>", "It is mild", " in both.", "<|im_end|>"],
]
TEMPLATE = (
    "{{ tools | map(attribute='function.name') | join(' ') if tools }}"
    "{% for m in messages %}[{{ m.role }}]{{ m.reasoning_content }}|{{ m.content }}"
    "{% for call in m.tool_calls %}|{{ call.function.name }}({{ call.function.arguments.values() | join }}){% endfor %}"
    "{% endfor %}{% if add_generation_prompt %}"
    "{{ '<|informed|>' if messages[-1].role == 'tool' else '<|asked|>' }}"
    "{{ '<think></think>' if enable_thinking is false else '<think>' if opens_thinking }}{% endif %}"
)


def tool(name, **properties):
    schema = {
        "type": "object",
        "properties": properties,
        "required": [*properties],
        "additionalProperties": False,
    }
    return {"type": "function", "function": {"name": name, "parameters": schema}}


TOOLS = [tool("weather", city={"enum": CITIES}), tool("clock", zone={"enum": ["UTC", "CET"]})]
STRICT_TOOLS = [tool | {"function": tool["function"] | {"strict": True}} for tool in TOOLS]


def save_caller(folder, scripts=SCRIPTS, template=TEMPLATE, markers=MARKERS, **changes):
    """The layers add nothing, so the logits depend on the last token alone."""
    save_tiny(folder, tie_word_embeddings=False, **{"vocab_size": 288} | changes)
    tokenizer = json.loads((folder / "tokenizer.json").read_text())
    vocabulary, added = tokenizer["model"]["vocab"], tokenizer["added_tokens"]
    vocabulary.update({token["content"]: token["id"] for token in added})
    bytewise = ByteLevel(add_prefix_space=False, use_regex=False)

    def token_id(piece):
        return vocabulary.setdefault(bytewise.pre_tokenize_str(piece)[0][0], len(vocabulary))

    added += [added[0] | {"content": marker, "id": token_id(marker)} for marker in markers]
    steps = [step for script in scripts for step in pairwise(map(token_id, script))]
    (folder / "tokenizer.json").write_text(json.dumps(tokenizer))
    (folder / "chat_template.jinja").write_text(template)

    weights = load_file(folder / "model.safetensors")
    for name, weight in weights.items():
        weight.fill_(1 if "norm" in name else 0)
    embedding, head = weights["model.embed_tokens.weight"], weights["lm_head.weight"]
    for state, (token, following) in enumerate(steps):
        embedding[token] = torch.eye(embedding.shape[1])[state]
        head[following, state] = 5
    save_file(weights, folder / "model.safetensors")
    return folder
