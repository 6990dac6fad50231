"""The kinds of corpus: pairs, documents, and tokens with labels.

Whatever differs between them is a method of `CorpusKind`. `kind_of` chooses the class from a
config, and no other code needs to ask which kind it is.
"""

from ml_collections import ConfigDict

from attnlab.config.settings import corpus_kind
from attnlab.kinds.base import CorpusKind
from attnlab.kinds.documents import Documents
from attnlab.kinds.pairs import LabelledTokens, Pairs


def kind_of(config: ConfigDict) -> type[CorpusKind]:
    if config.model.labels:
        return LabelledTokens
    return {"pairs": Pairs, "text": Documents}[corpus_kind(config)]
