"""Compares an imported language model with transformers, which this script needs beside PyTorch.

    python experiments/import_parity.py reference MODEL SENTENCES.txt reference.json
    python experiments/import_parity.py compare WORKDIR reference.json

The two steps may run in different environments.
"""

import json
import sys
from pathlib import Path

PROMPTS, NEW_TOKENS = 64, 24
OTHER_TEXTS = [
    "def f(x):\n    if x:\n\t\treturn 1\n\n\n    return  2 \n",
    "<|im_start|>user\nWhat is 2+2?<|im_end|>\n<|im_start|>assistant\n It is 4.",
    "Q: 東京は雨ですか。\nA: Да, идёт дождь. 🙂 cafe\u0301 نعم",
]


def reference(name, sentences, output):
    """Each prompt is taken on its own, so that no padding touches it."""
    import torch
    import transformers

    # As tokenizer.json has it. AutoTokenizer rebuilds SmolLM2's without its rule for digits.
    tokenizer = transformers.PreTrainedTokenizerFast.from_pretrained(name)
    model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    records = []
    lines = Path(sentences).read_text("utf-8").splitlines()[:PROMPTS] + OTHER_TEXTS
    for index, line in enumerate(lines):
        prompt = " ".join(line.split()[: 1 + index % 16])
        inputs = tokenizer(prompt, return_tensors="pt")
        text = tokenizer(line, add_special_tokens=False).input_ids
        ids = torch.tensor([[model.config.bos_token_id, *text]])
        with torch.no_grad():
            log_probs = model(ids).logits[0, :-1].log_softmax(-1).gather(1, ids[0, 1:, None])
            written = model.generate(**inputs, max_new_tokens=NEW_TOKENS, do_sample=False)
            # As lm-evaluation-harness scores the second half of the text, given the first.
            cut, whole = line.index(" ", len(line) // 3), tokenizer(line).input_ids
            each = model(torch.tensor([whole])).logits[0, :-1].log_softmax(-1)
            given = len(tokenizer(line[:cut].rstrip()).input_ids)
            rest = each[range(len(each)), whole[1:]][given - 1 :].sum().item()
        new = written[0, inputs.input_ids.shape[1] :]
        greedy = prompt + tokenizer.decode(new, skip_special_tokens=True)
        records.append([line, log_probs[:, 0].tolist(), prompt, greedy, cut, rest])
    Path(output).write_text(json.dumps(records))


def compare(workdir, stored):
    import attnlab

    model = attnlab.load(workdir)
    lines, log_probs, prompts, greedy, cuts, rests = zip(
        *json.loads(Path(stored).read_text()), strict=True
    )
    largest = max(
        abs(ours - theirs)
        for scored, own in zip(model.score(lines), log_probs, strict=True)
        for ours, theirs in zip(scored.token_log_probs, own, strict=True)
    )
    halves = zip(*((x[:cut], x[cut:]) for x, cut in zip(lines, cuts, strict=True)), strict=True)
    gaps = (abs(one.log_prob - rest) for one, rest in zip(model.score(*halves), rests, strict=True))
    equal = sum(map(str.__eq__, model.generate(prompts, max_length=NEW_TOKENS), greedy))
    print(f"Largest difference in a log-probability: {largest:.1e}")
    print(f"In that of a whole continuation: {max(gaps):.1e}")
    print(f"Equal greedy outputs: {equal} of {len(prompts)}")


if __name__ == "__main__":
    {"reference": reference, "compare": compare}[sys.argv[1]](*sys.argv[2:])
