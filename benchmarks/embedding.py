"""Texts of mixed lengths, from strings to vectors: Jumar beside sentence-transformers and ONNX Runtime.

Needs `pip install sentence-transformers onnxruntime`. The others get batches sorted by length, at whichever batch
size is fastest for each. Every engine has a process of its own, and they take turns, so that drift reaches all alike.
"""

import argparse
import multiprocessing
import os
import random
import re
import statistics
import time
from concurrent.futures import ProcessPoolExecutor
from pydoc_data.topics import topics

import numpy as np

ONNX_FILES = {"float32": "onnx/model.onnx", "int8": "onnx/model_quantized.onnx"}
BATCH_SIZES = 1, 4, 8, 32
LONGEST = 256


def make_texts(count):
    """Runs of words from Python's reference manual. Their lengths are log-uniform, from 5 to 200 words."""
    words, draw = re.findall(r"[A-Za-z]+[,.]?", " ".join(topics.values())), random.Random(0)
    starts = (draw.randrange(len(words) - 200) for _ in range(count))
    return [" ".join(words[start : start + round(5 * 40 ** draw.random())]) for start in starts]


def start_jumar(args):
    from jumar import LLM

    options = {"quantization": "int8"} if args.precision == "int8" else {"dtype": args.precision}
    llm = LLM(args.model, max_model_len=LONGEST, **options)

    def embed(texts, _):
        outputs = llm.encode(texts, truncate_prompt_tokens=-1, use_tqdm=False)
        return np.stack([output.outputs.data.numpy() for output in outputs])

    return embed


def start_sentence_transformers(args):
    import torch
    from sentence_transformers import SentenceTransformer

    model = SentenceTransformer(args.model, device="cpu")
    model.max_seq_length = LONGEST
    if args.precision == "int8":
        torch.ao.quantization.quantize_dynamic(model, {torch.nn.Linear}, inplace=True)
    else:
        model.to(getattr(torch, args.precision))
    return lambda texts, size: model.encode(texts, batch_size=size)  # which sorts them itself


def start_onnx_runtime(args):
    import onnxruntime
    from huggingface_hub import hf_hub_download
    from tokenizers import Tokenizer

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = len(os.sched_getaffinity(0))
    session = onnxruntime.InferenceSession(hf_hub_download(args.onnx, ONNX_FILES[args.precision]), options)
    tokenizer = Tokenizer.from_file(hf_hub_download(args.model, "tokenizer.json"))
    tokenizer.no_padding()
    tokenizer.enable_truncation(LONGEST)

    def embed(texts, size):
        tokens = [encoding.ids for encoding in tokenizer.encode_batch_fast(texts)]
        order, sums = np.argsort([-len(own) for own in tokens]), []
        for first in range(0, len(order), size):
            batch = [tokens[index] for index in order[first : first + size]]
            mask = (np.arange(len(batch[0])) < np.array([[len(own)] for own in batch])).astype(np.int64)
            ids = np.zeros_like(mask)
            ids[mask == 1] = np.concatenate(batch)
            inputs = {"input_ids": ids, "attention_mask": mask, "token_type_ids": np.zeros_like(ids)}
            sums.append((mask[:, None].astype(np.float32) @ session.run(None, inputs)[0])[:, 0])
        return unit(np.concatenate(sums)[np.argsort(order)])

    return embed


ENGINES = {
    "Jumar": start_jumar,
    "sentence-transformers": start_sentence_transformers,
    "ONNX Runtime": start_onnx_runtime,
}
_started = []


def unit(vectors):
    return vectors / np.linalg.norm(vectors, axis=1, keepdims=True)


def timed(name, args, texts, batch_size):
    """Runs in the engine's process. The first call starts it and warms it up."""
    if not _started:
        _started.append(ENGINES[name](args))
        _started[0](texts[:64], batch_size)
    time.sleep(0.5)  # until the last engine's threads have stopped spinning
    began = time.perf_counter()
    vectors = _started[0](texts, batch_size)
    return time.perf_counter() - began, vectors


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--model", default="sentence-transformers/all-MiniLM-L6-v2", help="One that pools by mean."
    )
    parser.add_argument("--onnx", default="Xenova/all-MiniLM-L6-v2", help="The same model's ONNX files.")
    parser.add_argument("--precision", choices=["float32", "bfloat16", "int8"], default="float32")
    parser.add_argument("--texts", type=int, default=1000)
    parser.add_argument("--repeats", type=int, default=5)
    args = parser.parse_args()
    texts, context = make_texts(args.texts), multiprocessing.get_context("spawn")
    names = [name for name in ENGINES if name != "ONNX Runtime" or args.precision in ONNX_FILES]
    processes = {name: ProcessPoolExecutor(1, context) for name in names}

    def run(name, batch_size):
        return processes[name].submit(timed, name, args, texts, batch_size).result()

    sizes = {name: min(BATCH_SIZES, key=lambda size, name=name: run(name, size)[0]) for name in names[1:]}
    rounds = [{name: run(name, sizes.get(name)) for name in names} for _ in range(args.repeats)]
    medians = {name: statistics.median(results[name][0] for results in rounds) for name in names}
    print("| Engine | Batch size | Texts/s | Range | Least cosine with Jumar's |\n|---|---|---|---|---|")
    for name in names:
        speeds = [len(texts) / results[name][0] for results in rounds]
        cosine = (unit(rounds[0][name][1]) * unit(rounds[0]["Jumar"][1])).sum(1).min()
        cells = (
            sizes.get(name, ""),
            f"{len(texts) / medians[name]:.0f}",
            f"{min(speeds):.0f}-{max(speeds):.0f}",
        )
        print(f"| {name} | {' | '.join(map(str, cells))} | {cosine:.6f} |")
        processes[name].shutdown()
    ratio = min(medians[name] for name in names[1:]) / medians["Jumar"]
    print(f"\nIn {args.precision}, Jumar is {ratio:.2f} times as fast as the better of the others.")


if __name__ == "__main__":
    main()
