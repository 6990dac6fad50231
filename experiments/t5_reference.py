"""Stores transformers' greedy outputs and logits, for t5_parity.py. It needs no attnlab.

pip install torch transformers sentencepiece
python experiments/t5_reference.py MODEL ENGLISH_FILE REFERENCE.npz
"""

import sys
from pathlib import Path

import numpy as np
import torch
import transformers

PROMPT = "translate English to German: "
LINES, WITH_LOGITS, BATCH = 256, 16, 32


@torch.no_grad()
def main(name: str, english: str, output: str) -> None:
    sources = [PROMPT + line for line in Path(english).read_text("utf-8").splitlines()[:LINES]]
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    model = transformers.AutoModelForSeq2SeqLM.from_pretrained(name).eval()
    outputs, arrays = [], {}
    for start in range(0, len(sources), BATCH):
        inputs = tokenizer(sources[start : start + BATCH], return_tensors="pt", padding=True)
        ids = model.generate(**inputs, num_beams=1, do_sample=False, max_new_tokens=256)
        outputs += tokenizer.batch_decode(
            ids, skip_special_tokens=True, clean_up_tokenization_spaces=False
        )
    for index in range(WITH_LOGITS):
        source, target = (
            tokenizer(x[index], return_tensors="pt").input_ids for x in (sources, outputs)
        )
        arrays[f"target_{index}"] = target[0]
        arrays[f"logits_{index}"] = model(input_ids=source, labels=target).logits[0]
    np.savez(output, sources=sources, outputs=outputs, **arrays)


if __name__ == "__main__":
    main(*sys.argv[1:])
