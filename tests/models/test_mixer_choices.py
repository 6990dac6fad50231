"""Choices of mixers that are refused when the model is built, and the gallery as plugins."""

import ast
import re

import jax
import numpy as np
import pytest

from attnlab import attention, mechanisms
from attnlab.attention.mixers import MIXERS
from attnlab.batch import text_batch
from attnlab.errors import UserError
from attnlab.models.build import build_graph
from attnlab.runs.config import require_effect, resolve_stored
from attnlab.runs.plugins import run_plugin
from tests.support import ROOT, config_of

pytestmark = pytest.mark.usefixtures("own_registries")
GALLERY = sorted(ROOT.glob("attnlab/mechanisms/[a-z]*.py"))


def _config(mixers, positions="rotary", **more):
    return config_of(
        model__encoder__kind="none",
        data__running_text=True,
        model__features=16,
        model__decoder__layers=2,
        model__decoder__mixers=mixers,
        model__transformer__positions=positions,
        **more,
    )


def _built(*arguments, **more):
    return build_graph(_config(*arguments, **more), None, 9)


@pytest.mark.parametrize("positions", ["alibi", "relative"])
@pytest.mark.parametrize(
    ("mixers", "reason"),
    [
        ("smeared", "SmearedKeys never calls context.position_bias"),
        ("attention,smeared", "SmearedKeys never calls"),
        ("gated_delta,gated_linear", "no mixer has scores"),
    ],
)
def test_positions_that_would_be_ignored_are_refused(caplog, mixers, reason, positions):
    run_plugin(ROOT / "tests/fixtures/smeared_from_nothing.py")
    with pytest.raises(UserError, match=f"positions={positions} would have no effect: {reason}"):
        _built(mixers, positions)
    build_graph(resolve_stored(_config(mixers, positions)), None, 9)  # a stored run opens
    assert reason in caplog.text


def test_in_a_hybrid_they_reach_the_layers_that_have_scores():
    graphs = [_built("gated_delta,window", kind) for kind in ("alibi", "none")]
    params, batch = graphs[0].initialise(0), text_batch([[3, 4, 5, 6, 7]], 1, 4)
    logits = (jax.jit(lambda one=one: one.bind(params)(batch))() for one in graphs)
    assert not np.allclose(*logits, atol=1e-3)


@pytest.mark.parametrize("name", ["value_residual", "shared_kv"])
def test_a_layer_without_the_one_that_it_reads_is_refused(name):
    with pytest.raises(UserError, match=f"layer 0. Make that {name} too"):
        _built(f"attention,{name}")


def test_shared_keys_halve_the_state():
    usual, shared = (_built(name).state_bytes(0, 1000) for name in ("attention", "shared_kv"))
    assert shared == pytest.approx(usual / 2, rel=0.01)


@pytest.mark.parametrize("name", ["window", "forgetting", "differential", "value_residual"])
def test_a_subclass_has_all_of_attentions_parameters(name):
    assert _built("attention").shapes.items() <= _built(name).shapes.items()


def test_sigmoids_bias_follows_the_context_length():
    config = _config("attention", model__attention__self_normaliser="sigmoid", data__window=200)
    assert config.model.sigmoid.length == 200


def test_a_changed_copy_of_a_gallery_file_replaces_it(tmp_path, own_registries):
    source = (ROOT / "attnlab/mechanisms/block_sparse.py").read_text()
    (tmp_path / "mine.py").write_text(source.replace("Size = 16", "Size = 5, more=1"))
    run_plugin(tmp_path / "mine.py")

    def size(**given):
        require_effect(config := _config("block_sparse", **given))
        graph = build_graph(config, None, 9)
        params = {name: np.zeros(x.shape, x.dtype) for name, x in graph.shapes.items()}
        return graph.bind(params).decoder.stack.layers[0].self_attention.size

    assert size() == 5
    assert size(model__block_sparse__size=16, model__block_sparse__more=2) == 16
    own_registries()
    assert MIXERS["block_sparse"] is mechanisms.block_sparse.BlockSparse
    with pytest.raises(ValueError, match="built in"):
        attention.register_mixer("window")(attention.SelfAttention)


@pytest.mark.parametrize("path", GALLERY, ids=lambda path: path.stem)
def test_a_gallery_file_is_short_and_uses_public_names_only(path):
    tree = ast.parse(path.read_text())
    for node in ast.walk(tree):
        if isinstance(node, ast.ImportFrom) and node.module.startswith("attnlab"):
            assert node.module == "attnlab.attention"
            assert {one.name for one in node.names} <= set(attention.__all__)
        assert not re.match("_(?!replace$)[a-z]", getattr(node, "attr", ""))
    mechanism = [node for node in tree.body if isinstance(node, ast.ClassDef)][-1]
    lines = list(filter(None, ast.unparse(mechanism).splitlines()))
    assert len(lines) <= (60 if path.stem == "rwkv7" else 30)  # RWKV-7 shares no default step
