"""python experiments/lead_by_token.py BASELINE_RUN OTHER_RUN...

Splits the gap in test loss between language models by the kind of token. The runs need one
vocabulary and window, as those in a scorecard's folder text/runs have.
"""

import sys

import numpy as np

from attnlab.evaluation.evaluate import final_test_set
from attnlab.inference.windows import score_in_windows
from attnlab.runs.workdir import Workdir
from attnlab.trained.loading import load_trained


def repeats_a_bigram(tokens, windows):
    """Marks each predicted token that completes a pair of tokens which its window had before."""
    marks = np.zeros(len(tokens), bool)
    for start, first_new, stop in windows:
        seen = set()
        for end in range(start + 1, stop):
            bigram = tokens[end - 1], tokens[end]
            marks[end] |= end >= first_new and bigram in seen
            seen.add(bigram)
    return marks[1:]


models = [load_trained([Workdir(path)]) for path in sys.argv[1:]]
kind = models[0].kind
requests = [request for request, _ in kind.example_requests(final_test_set(models[0]).examples)]
windows = [kind.example_windows(request, carries_state=False) for request in requests]
is_bigram = np.concatenate([*map(repeats_a_bigram, (x.tokens for x in requests), windows)])
groups = {
    "far repeats": np.concatenate([*map(kind.far_repeats, requests, windows)]),
    "all repeated bigrams": is_bigram,
    "other tokens": ~is_bigram,
}
baseline, *others = (
    -np.concatenate([x.log_probs for x in score_in_windows(m.compiled, requests, windows)[0]])
    for m in models
)
for path, losses in zip(sys.argv[2:], others, strict=True):
    gaps = losses - baseline
    print(f"{path}: {gaps.mean():+.3f} nats a token, of which")
    for name, members in groups.items():
        print(
            f"  {gaps[members].sum() / len(gaps):+.3f} on {name} ({members.mean():.1%} of tokens)"
        )
