"""A curriculum: training starts on the shortest sources, and their length doubles with success."""

from collections.abc import Sequence

import numpy as np

from attnlab.data.examples import Item


class Curriculum:
    """At level n, a run trains on the sources of up to `longest[n]` tokens.

    Args:
        lengths: the tokens of each training source, without its end token.
        threshold: the dev accuracy, in percent, at which a level is passed.
    """

    def __init__(self, lengths: np.ndarray, threshold: float) -> None:
        self._threshold, self.longest = threshold, [int(lengths.max())]
        # A first level with few sources would be learnt by heart, and never be passed on dev.
        while self.longest[0] > 1 and np.mean(lengths <= self.longest[0] // 2) >= 0.1:
            self.longest.insert(0, self.longest[0] // 2)

    def level_after(self, level: int, dev_items: Sequence[Item]) -> int:
        """Moves up while the model passes the dev items that were new at its level."""
        while level + 1 < len(self.longest):
            shorter = self.longest[level - 1] if level else -1
            items = [item for item in dev_items if shorter < item.length <= self.longest[level]]
            right = sum(item.right_tokens for item in items)
            if 100 * right < self._threshold * sum(item.tokens for item in items):
                break
            level += 1
        return level
