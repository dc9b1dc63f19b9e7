"""Finding a model's files, and reading its config, tokenizer, chat template and weights."""
