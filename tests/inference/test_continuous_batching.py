import pytest

from attnlab.inference.requests import bucket_by_length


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
