"""llama.cpp, through its C API with multi-sequence batches. Runs in the peers' environment."""

import logging

import llama_cpp as llama
import numpy as np
from protocol import serve

BATCH_TOKENS = 2048


class LlamaCpp:
    def __init__(self, model, threads, flash_attention):
        logging.getLogger("llama-cpp-python").setLevel(logging.CRITICAL)
        llama.llama_backend_init()
        params = llama.llama_model_default_params()
        self.model = llama.llama_model_load_from_file(model.encode(), params)
        if not self.model:
            raise RuntimeError(f"llama.cpp cannot load {model}")
        self.vocab_size = llama.llama_vocab_n_tokens(llama.llama_model_get_vocab(self.model))
        self.batch = llama.llama_batch_init(BATCH_TOKENS, 0, 1)
        self.threads = threads
        self.flash_attention = flash_attention
        self.context, self.sequences, self.length = None, 0, 0

    def generate(self, prompts, output_tokens, clock):
        context = self.empty_context(len(prompts), len(prompts[0]) + output_tokens)
        clock.start()
        rows = [
            (sequence, position, token, position == len(prompt) - 1)
            for sequence, prompt in enumerate(prompts)
            for position, token in enumerate(prompt)
        ]
        steps = [self.decode(context, rows)]
        clock.tick()
        for position in range(len(prompts[0]), len(prompts[0]) + output_tokens - 1):
            rows = [(sequence, position, token, True) for sequence, token in enumerate(steps[-1])]
            steps.append(self.decode(context, rows))
            clock.tick()
        return [list(answer) for answer in zip(*steps, strict=True)]

    def empty_context(self, sequences, length):
        """Kept while it fits, as the other engines keep their buffers: a new one's pages fault on the clock."""
        if sequences > self.sequences or length > self.length:
            if self.context:
                llama.llama_free(self.context)
            self.context, self.sequences, self.length = self.new_context(sequences, length), sequences, length
        llama.llama_memory_clear(llama.llama_get_memory(self.context), False)
        return self.context

    def new_context(self, sequences, length):
        """No larger than the workload needs, which is llama.cpp's best case for speed and memory."""
        params = llama.llama_context_default_params()
        params.n_seq_max = sequences
        params.n_ctx = sequences * -(-length // 256) * 256
        params.n_batch = BATCH_TOKENS
        params.n_threads = params.n_threads_batch = self.threads
        params.flash_attn_type = (
            llama.LLAMA_FLASH_ATTN_TYPE_ENABLED
            if self.flash_attention
            else llama.LLAMA_FLASH_ATTN_TYPE_DISABLED
        )
        context = llama.llama_init_from_model(self.model, params)
        if not context:
            raise RuntimeError("llama.cpp cannot make a context")
        return context

    def decode(self, context, rows):
        """Run rows of (sequence, position, token, samples), and return the token that each sampler picks."""
        if len(rows) > BATCH_TOKENS:
            return self.decode(context, rows[:BATCH_TOKENS]) + self.decode(context, rows[BATCH_TOKENS:])
        batch = self.batch
        batch.n_tokens = len(rows)
        for index, (sequence, position, token, samples) in enumerate(rows):
            batch.token[index] = token
            batch.pos[index] = position
            batch.n_seq_id[index] = 1
            batch.seq_id[index][0] = sequence
            batch.logits[index] = samples
        if status := llama.llama_decode(context, batch):
            raise RuntimeError(f"llama_decode returned {status}")
        logits = (llama.llama_get_logits_ith(context, index) for index, row in enumerate(rows) if row[-1])
        return [int(np.ctypeslib.as_array(row, (self.vocab_size,)).argmax()) for row in logits]


if __name__ == "__main__":
    serve(LlamaCpp)
