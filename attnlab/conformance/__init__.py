"""Checks that every score, normaliser, mixer, encoder and decoder must pass, yours included.

@pytest.mark.parametrize("case", conformance.cases("my_score"), ids=str)
def test_conformance(case):
    case.run()

`attnlab check --plugins=mine.py` runs them from the command line.
"""

from attnlab.conformance.suite import Case, cases

__all__ = ["Case", "cases"]
