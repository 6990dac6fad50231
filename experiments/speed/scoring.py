"""Processor time to score the last words of LAMBADA's first passages, beside transformers.

    python experiments/speed/scoring.py attnlab WORKDIR lambada_test.jsonl.gz
    peers/bin/python experiments/speed/scoring.py transformers MODEL lambada_test.jsonl.gz

Loading is not counted. attnlab's first round compiles, with an empty compilation cache.
"""

import gzip
import itertools
import json
import sys
import time

ITEMS, ROUNDS = 100, 3


def with_attnlab(workdir):
    import attnlab

    model = attnlab.load(workdir)
    return lambda prompts, words: [one.log_prob for one in model.score(prompts, words)]


def with_transformers(name):
    """One item at a time, so that nothing is padded, and with logits only where they are read."""
    import torch
    import transformers

    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)

    @torch.inference_mode()
    def score(prompt, word):
        ids = tokenizer(prompt + word, return_tensors="pt").input_ids
        count = ids.shape[1] - len(tokenizer(prompt).input_ids)
        logits = model(ids[:, :-1], logits_to_keep=count, use_cache=False).logits[0]
        return logits.log_softmax(-1).gather(1, ids[0, -count:, None]).sum().item()

    return lambda prompts, words: list(map(score, prompts, words))


def main(side, name, corpus):
    with gzip.open(corpus, "rt", encoding="utf-8") as file:
        texts = [json.loads(line)["text"] for line in itertools.islice(file, ITEMS)]
    prompts, _, words = zip(*(text.rpartition(" ") for text in texts), strict=True)
    score = {"attnlab": with_attnlab, "transformers": with_transformers}[side](name)
    for _ in range(ROUNDS):
        started = time.process_time(), time.perf_counter()
        total = sum(score(prompts, [f" {word}" for word in words]))
        used, waited = time.process_time() - started[0], time.perf_counter() - started[1]
        print(f"{used:.1f} CPU-seconds, {waited:.1f} s; log-probability {total:.3f}")


if __name__ == "__main__":
    main(*sys.argv[1:])
