"""Answer a question from a few passages: embed to find candidates, rerank them, and let a chat model answer."""

import sys

import numpy as np

from jumar import LLM, SamplingParams

PASSAGES = [
    "A jumar is a handled ascender. Its cam slides up a fixed rope, and locks when it is loaded.",
    "The jumar was first sold in 1958, in Switzerland.",
    "The Prusik knot, described in 1931, lets a climber go up a rope with only a loop of cord.",
    "A carabiner is a metal loop with a sprung gate, which joins ropes to anchors.",
    "Crampons are spikes that are strapped to boots for walking on ice.",
    "The Matterhorn was first climbed in 1865.",
]
question = " ".join(sys.argv[1:]) or "In which year was the jumar first sold?"

with LLM("sentence-transformers/all-MiniLM-L6-v2") as embedder:
    query, *vectors = (output.outputs.embedding for output in embedder.embed([question, *PASSAGES]))
# The vectors have length 1, so their products are cosines.
candidates = [PASSAGES[index] for index in np.argsort(-np.dot(vectors, query))[:4]]

with LLM("cross-encoder/ms-marco-MiniLM-L6-v2") as reranker:
    scores = [output.outputs.score for output in reranker.score(question, candidates)]
best = sorted(zip(scores, candidates, strict=True), reverse=True)[:2]
for score, passage in best:
    print(f"{score:6.2f}  {passage}")

prompt = "\n".join(
    ["Answer from these passages.", *(passage for _, passage in best), f"Question: {question}"]
)
with LLM("HuggingFaceTB/SmolLM2-135M-Instruct") as writer:
    (output,) = writer.chat(
        [{"role": "user", "content": prompt}], SamplingParams(temperature=0, max_tokens=48)
    )
print("Answer:", output.outputs[0].text)
