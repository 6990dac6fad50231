import threading

import jax
import pytest

import attnlab
from attnlab.inference import engine
from attnlab.inference.continuous_batching import bucket_by_length, in_threads
from tests.support import TRANSFORMER, model


def test_jobs_overlap_and_their_errors_come_out():
    both = threading.Barrier(2, timeout=30)

    def job(name):
        both.wait()
        yield from (f"{name}{n}" for n in range(2))

    assert sorted(in_threads([job("a"), job("b"), iter("c")], 2)) == ["a0", "a1", "b0", "b1", "c"]
    with pytest.raises(ZeroDivisionError):
        list(in_threads([iter("ab"), (1 / n for n in (1, 0))], 2))


def test_two_searches_on_one_device_give_the_results_of_one(monkeypatch):
    lines = [
        " ".join("abcdefghij"[start : start + size]) for start in range(7) for size in (2, 3, 4)
    ]
    wanted, counts = model(TRANSFORMER).translate(lines, beam_size=1), []

    def counted(jobs, threads):
        counts.append((len(jobs), threads))
        return in_threads(jobs, threads)

    monkeypatch.setattr(jax, "local_devices", lambda: jax.devices()[:1])
    monkeypatch.setattr(engine, "in_threads", counted)
    assert attnlab.load(TRANSFORMER, batch_size=4).translate(lines, beam_size=1) == wanted
    assert counts == [(2, 2)]


@pytest.mark.parametrize("devices", [1, 3])
def test_lengths_from_1_to_200_need_few_shapes(devices):
    lengths = {index: 1 + index * 7 % 200 for index in range(1000)}
    buckets = [batch for one in bucket_by_length(lengths, 64, devices) for batch in one.batches()]
    assert len({(bucket.batch_size, bucket.width) for bucket in buckets}) <= 5
    assert sorted(index for bucket in buckets for index in bucket.indices) == list(lengths)
    for bucket in buckets:
        assert len(bucket.indices) <= bucket.batch_size
        assert bucket.batch_size % devices == 0
        assert max(lengths[index] for index in bucket.indices) <= bucket.width
