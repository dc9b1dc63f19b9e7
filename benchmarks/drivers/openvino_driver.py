"""OpenVINO GenAI, through either of its pipelines. Runs in the peers' environment."""

import json
from pathlib import Path

import numpy as np
import openvino
import openvino_genai as genai
from protocol import serve

BATCH_TOKENS = 2048


def greedy(output_tokens):
    return genai.GenerationConfig(max_new_tokens=output_tokens, ignore_eos=True)


def tensor(rows):
    return openvino.Tensor(np.array(rows, np.int64))


class Ticker(genai.StreamerBase):
    def __init__(self, clock):
        super().__init__()
        self.clock = clock

    def write(self, token):
        self.clock.tick()
        return genai.StreamingStatus.RUNNING

    def end(self):
        pass


class OpenVino:
    def __init__(self, model, threads, continuous_batching):
        self.vocab_size = json.loads(Path(model, "config.json").read_text())["vocab_size"]
        properties = {"INFERENCE_NUM_THREADS": threads}
        if continuous_batching:
            scheduler = genai.SchedulerConfig()
            scheduler.max_num_batched_tokens = BATCH_TOKENS
            scheduler.enable_prefix_caching = False
            self.pipeline = genai.ContinuousBatchingPipeline(model, scheduler, "CPU", properties)
            self.generate = self.generate_paged
        else:
            self.pipeline = genai.LLMPipeline(model, "CPU", ATTENTION_BACKEND="SDPA", **properties)
            self.generate = self.generate_stateful

    def generate_paged(self, prompts, output_tokens, clock):
        clock.start()
        handles = [
            self.pipeline.add_request(index, tensor([prompt]), greedy(output_tokens))
            for index, prompt in enumerate(prompts)
        ]
        while self.pipeline.has_non_finished_requests():
            self.pipeline.step()
            # A step in the middle of a long prompt brings no token.
            if clock.ticks or handles[0].can_read():
                clock.tick()
        return [handle.read_all()[0].generated_ids for handle in handles]

    def generate_stateful(self, prompts, output_tokens, clock):
        streamer = Ticker(clock) if len(prompts) == 1 else None  # it cannot stream a batch
        clock.start()
        result = self.pipeline.generate(tensor(prompts), greedy(output_tokens), streamer)
        if not streamer:
            clock.tick()
        return result.tokens


if __name__ == "__main__":
    serve(OpenVino)
