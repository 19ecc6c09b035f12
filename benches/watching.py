"""Prints the seconds that a short generation takes, plain and then watched: the median of three of each."""

import contextlib
import os
import statistics
import sys
import tempfile
import time

os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"

import torch
import transformers

import attnfuzz


def main(name: str) -> None:
    model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.bfloat16)
    for module in model.modules():
        # On some CPUs bf16 is ten times slower in GPT-2's own layout, which would flatter the ratio.
        if isinstance(module, transformers.Conv1D):
            module.weight.data = module.weight.data.T.contiguous().T
    tokenizer = transformers.AutoTokenizer.from_pretrained(name, padding_side="left")
    tokenizer.pad_token = tokenizer.eos_token
    inputs = tokenizer(["The quick brown fox jumps over the lazy dog", "Hello"], padding=True, return_tensors="pt")

    def seconds(is_watched: bool) -> float:
        start = time.perf_counter()
        with attnfuzz.watch(model, reports=reports, quiet=True) if is_watched else contextlib.nullcontext():
            model.generate(**inputs, max_new_tokens=20, min_new_tokens=20, do_sample=False)
        return time.perf_counter() - start

    with tempfile.TemporaryDirectory() as reports:
        seconds(False)
        print(*map(statistics.median, zip(*((seconds(False), seconds(True)) for _ in range(3)))))


if __name__ == "__main__":
    main(sys.argv[1])
