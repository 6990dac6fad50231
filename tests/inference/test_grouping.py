import pytest

from attnlab.inference.grouping import group_by_length


@pytest.mark.parametrize("devices", [1, 3])
def test_lengths_from_1_to_200_need_few_shapes(devices):
    lengths = {index: 1 + index * 7 % 200 for index in range(1000)}
    groups = [batch for one in group_by_length(lengths, 64, devices) for batch in one.batches()]
    assert len({(group.height, group.width) for group in groups}) <= 5
    assert sorted(index for group in groups for index in group.indices) == list(lengths)
    for group in groups:
        assert len(group.indices) <= group.height
        assert group.height % devices == 0
        assert max(lengths[index] for index in group.indices) <= group.width
