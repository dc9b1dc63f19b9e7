"""Jumar, started as an `LLM`. Its engine is called directly, for the time of each token."""

from protocol import serve

from jumar import LLM, SamplingParams


class Jumar:
    def __init__(self, **options):
        self.llm = LLM(skip_tokenizer_init=True, **options)
        self.engine = self.llm.llm_engine
        self.vocab_size = self.engine.model.vocab_size

    def generate(self, prompts, output_tokens, clock):
        params = SamplingParams(temperature=0, max_tokens=output_tokens, ignore_eos=True)
        inputs = self.engine.inputs
        self.engine.control("reset_prefix_cache")
        clock.start()
        requests = [inputs.check(inputs.encode(prompt), params) for prompt in prompts]
        results = self.engine.run(requests, on_delta=lambda _: clock.tick())
        return [list(result.outputs[0].token_ids) for result in results]


if __name__ == "__main__":
    serve(Jumar)
