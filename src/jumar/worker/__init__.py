"""One rank: its model, KV cache, input buffers and graphs."""
