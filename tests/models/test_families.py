"""Pairings of families, and the Neural GPU's bounded output."""

import jax
import pytest

from attnlab.errors import UserError
from attnlab.models.build import build_graph
from attnlab.models.interfaces import DECODERS
from tests.support import STORED, batch_of, config_of, model, tiny_flags

CONVOLUTIONAL = ["convs2s", "bytenet", "neural_gpu"]


def _graph(encoder, decoder, **more):
    sides = {"model__encoder__kind": encoder, "model__decoder__kind": decoder}
    sizes = {"model__encoder__layers": 1, "model__decoder__layers": 1, "model__features": 8}
    return build_graph(config_of(**sides | sizes | more), None, 9)


@pytest.mark.parametrize("decoder", DECODERS.names())
def test_any_encoder_fits_of_any_size(decoder):
    batch = batch_of([([3, 4, 1], [5, 1])])
    for encoder in {"gru", *CONVOLUTIONAL} - {decoder}:
        sizes = {"model__encoder__features": 12, "model__embedding_features": 6}
        graph = _graph(encoder, decoder, model__attention__score="bilinear", **sizes)
        logits = jax.eval_shape(lambda p, b=graph: b.bind(p)(batch), graph.shapes)
        assert logits.shape == (1, 12, 9)


@pytest.mark.parametrize(
    ("kind", "values", "reason"),
    [
        ("neural_gpu", {"model__encoder__features": 12}, "goes on updating its encoder's memory"),
        ("convs2s", {"model__convs2s__kernel": 4}, "needs an odd size"),
    ],
)
def test_what_cannot_work_is_refused(kind, values, reason):
    with pytest.raises(UserError, match=reason):
        _graph(kind, kind, **values)


@pytest.mark.parametrize("kind", ["convs2s", "bytenet"])
def test_the_step_state_does_not_grow_with_the_output(kind):
    graph, source = _graph(kind, kind), batch_of([([3, 4, 1], [1])]).source
    short, long = (
        jax.eval_shape(lambda p, n=n: graph.bind(p).start(source, n), graph.shapes)
        for n in (4, 4000)
    )
    assert short == long


def test_targets_longer_than_the_memory_are_dropped_and_counted(cli, tmp_path):
    # Three source tokens give ceil(1.2 x 3) + 2 = 6 columns: five symbols and the end token.
    rows = [f"a b\t{' '.join('c' * count)}\n" for count in (1, 5, 6, 9)]
    (corpus := tmp_path / "pairs.tsv").write_text("".join(rows))
    flags = tiny_flags(
        corpus,
        tmp_path / "run",
        data__dev=corpus,
        data__keep_overlap=True,
        model__decoder__kind="neural_gpu",
    )
    assert any(line.startswith("Dropped from train: 2 ") for line in cli("prepare", *flags).lines)


def test_the_memory_bounds_the_output_but_not_the_score():
    neural_gpu = model(STORED / "neural_gpu")
    (found,) = neural_gpu.search("a b", beam_size=1, min_length=20)
    assert (len(found.tokens), found.finished) == (6, False)
    assert -1e4 < neural_gpu.score("a b", " ".join("c" * 20)).log_prob < -20
