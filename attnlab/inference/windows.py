"""Scores texts that are longer than a model's context, one window at a time."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from attnlab.inference import teacher_forcing
from attnlab.inference.compiled import Compiled
from attnlab.inference.requests import Request
from attnlab.inference.teacher_forcing import TokenScores
from attnlab.runtime import hosts
from attnlab.runtime.progress import Progress

_FAR = 32


class Window(NamedTuple):
    """A stretch of a request's tokens that the model reads in one pass."""

    start: int
    first_new: int  # an earlier window has predicted the tokens before this one
    stop: int


class WindowedScores(NamedTuple):
    by_request: list[TokenScores]  # for each token of each continuation
    # For each position in a window: the summed loss, and the number of windows that reach it.
    by_position: np.ndarray


def sliding_windows(length: int, size: int, overlap: int) -> list[Window]:
    """Windows that each predict `size` tokens, of which `overlap` repeat the window before."""
    return [
        Window(start, start + 1 + (overlap if start else 0), min(start + size + 1, length))
        for start in range(0, max(length - 1 - overlap, 1), size - overlap)
    ]


def disjoint_windows(length: int, size: int) -> list[Window]:
    """The windows of lm-evaluation-harness: only the last one reaches back, to be of full size."""
    stops = {first_new: min(first_new + size, length) for first_new in range(1, length, size)}
    return [Window(max(stop - size - 1, 0), first_new, stop) for first_new, stop in stops.items()]


def far_repeats(tokens: Sequence[int], windows: Sequence[Window]) -> np.ndarray:
    """Marks each token that completes a trigram which was last seen over 32 tokens before.

    The earlier trigram must lie in the window that predicts the token. Only a model that recalls
    its context can do well on such tokens (Arora et al., 2023).
    """
    ends = np.arange(len(tokens))
    previous_ends, last_seen = np.full(len(tokens), -1), dict[tuple[int, int, int], int]()
    for end, trigram in enumerate(zip(tokens, tokens[1:], tokens[2:], strict=False), start=2):
        previous_ends[end], last_seen[trigram] = last_seen.get(trigram, -1), end
    is_far = ends - previous_ends > _FAR
    for start, first_new, stop in windows:
        is_far[first_new:stop] &= previous_ends[first_new:stop] - 2 >= start
    return is_far & (previous_ends >= 0)


def score_in_windows(
    model: Compiled,
    requests: Sequence[Request],
    windows: Sequence[Sequence[Window]],
    *,
    scores_overlap: bool = False,
    shared_by_hosts: bool = False,
    shows_progress: bool = False,
) -> WindowedScores:
    """Scores each continuation's tokens, each in the first of the request's windows that is new.

    Args:
        scores_overlap: also scores the tokens that a window repeats. They count for no request,
            but `by_position` needs them to show the loss at the start of a window.
        shared_by_hosts: each host takes a share of the windows, and leaves zeros for the others.
    """
    parts = []
    for index, (request, request_windows) in enumerate(zip(requests, windows, strict=True)):
        tokens, prompt_length = request.tokens, len(request.prompt)
        for start, first_new, stop in request_windows:
            first_counted = max(prompt_length, first_new)
            first_scored = max(prompt_length, start + 1) if scores_overlap else first_counted
            part = Request(request.source, tokens[start:first_scored], tokens[first_scored:stop])
            place = slice(first_counted - prompt_length, stop - prompt_length)
            parts.append((part, index, place, first_counted - first_scored))
    by_position = np.zeros((max((len(part.continuation) for part, *_ in parts), default=0), 2))
    if shared_by_hosts:
        parts = parts[hosts.share(len(parts))]

    with Progress("sequence", len(parts), hidden=not shows_progress) as progress:
        scores = teacher_forcing.score(model, [part for part, *_ in parts], progress.update)
    counts = [len(request.continuation) for request in requests]
    by_request = [TokenScores(np.zeros(count), np.zeros(count, bool)) for count in counts]
    for (_, index, place, repeats), (log_probs, likeliest) in zip(parts, scores, strict=True):
        by_request[index].log_probs[place] = log_probs[repeats:]
        by_request[index].likeliest[place] = likeliest[repeats:]
        by_position[: len(log_probs)] += np.stack([-log_probs, np.ones(len(log_probs))], axis=1)
    return WindowedScores(by_request, by_position)
