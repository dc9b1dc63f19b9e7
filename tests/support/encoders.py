"""Tiny encoders with random weights, saved by transformers, and a WordPiece tokenizer for them."""

import string

import torch

WORDS = ["rope", "grips", "the", "jumar", "what", "does", "query", "passage", "##s", ":", "?", ".", "Rope"]
LETTERS = [*string.ascii_lowercase, *(f"##{letter}" for letter in string.ascii_lowercase.replace("s", ""))]
VOCABULARY = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *WORDS, *LETTERS]

_SHAPE = {"hidden_size": 64, "num_attention_heads": 4, "num_hidden_layers": 2, "intermediate_size": 128}
KINDS = {
    "bert": _SHAPE,
    "roberta": _SHAPE | {"type_vocab_size": 1, "hidden_act": "gelu_new"},
    "xlm-roberta": _SHAPE | {"type_vocab_size": 1},
    "mpnet": _SHAPE,
    "distilbert": {"dim": 64, "n_heads": 4, "n_layers": 2, "hidden_dim": 128},
    "nomic_bert": _SHAPE,
    "modernbert": _SHAPE
    | {"num_hidden_layers": 4, "local_attention": 20, "classifier_pooling": "mean", "pad_token_id": 0}
    | dict.fromkeys(("bos_token_id", "eos_token_id", "cls_token_id", "sep_token_id"), 2),
}
SIZES = {"compilation_config": {"cudagraph_capture_sizes": [256]}, "max_num_batched_tokens": 256}


def save_encoder(folder, kind, head="", **changes):
    """`head` ends the name of one of transformers' AutoModel classes. No norm or bias keeps its plain start."""
    import transformers

    settings = KINDS[kind] | {"vocab_size": 256, "max_position_embeddings": 162} | changes
    with torch.random.fork_rng(), torch.no_grad():
        torch.manual_seed(0)
        model = getattr(transformers, f"AutoModel{head}").from_config(
            transformers.AutoConfig.for_model(kind, **settings)
        )
        for name, parameter in model.named_parameters():
            parameter.normal_(
                parameter.dim() == 1 and name.endswith("weight"), 1 if "relative" in name else 0.12
            )
    model.save_pretrained(folder)
    vocabulary = {token: index for index, token in enumerate(VOCABULARY)}
    transformers.BertTokenizer(vocabulary, do_lower_case=False).save_pretrained(folder)
    return folder


def without_padding(prompts):
    """RoBERTa's positions skip the padding token, which no text has."""
    return [[max(token, 2) for token in prompt] for prompt in prompts]


@torch.no_grad()
def pair_logits(folder, query, documents, **truncation):
    from transformers import AutoModelForSequenceClassification, AutoTokenizer

    model, tokenizer = (
        kind.from_pretrained(folder) for kind in (AutoModelForSequenceClassification, AutoTokenizer)
    )
    pairs = (tokenizer([query], [document], return_tensors="pt", **truncation) for document in documents)
    return torch.cat([model(**pair).logits[0] for pair in pairs])
