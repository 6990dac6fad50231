import copy
import json

import pytest

import attnlab
from attnlab.config.layers import Origin, layer
from attnlab.config.presets import preset_names
from attnlab.runs.config import parse_overrides, resolve
from attnlab.training.configuring import configure
from tests.support import config_of, settings


@pytest.mark.parametrize("name", preset_names())
def test_each_preset_builds_and_follows_its_steps(name):
    given = attnlab.load_config(name, {"train.steps": 50})
    config = configure(given, needs_corpus=False)
    assert config.train.warmup_steps == 5
    assert layer(config) == {"train.steps": 50}
    assert layer(given, Origin.PRESET).keys() == layer(config, Origin.PRESET).keys()  # no typos


def test_whatever_is_assigned_is_the_users_and_a_copy_knows_it():
    config = attnlab.load_config("rnn")
    config.model.features = config.model.features
    config.update_from_flattened_dict({"train.steps": 7})
    assert layer(copy.deepcopy(config)) == {"model.features": 256, "train.steps": 7}


def test_followers_are_filled_in_after_the_overrides():
    config = config_of(model__features=32, model__decoder__features=8, data__train="sort:train")
    assert (config.model.encoder.features, config.model.decoder.features) == (32, 8)
    assert (config.data.dev, config.data.test) == ("sort:dev", "sort:test")


@pytest.mark.parametrize(
    ("key", "text", "value"),
    [
        ("train.steps", "1e4", 10_000),
        ("train.learning_rate", "1", 1.0),
        ("data.lexicon", "true", True),
        ("data.source_column", "2", "2"),
        ("data.train", "a.de,a.en", "a.de,a.en"),
        ("plugins", "a.py,b.py", ("a.py", "b.py")),
    ],
)
def test_values_from_the_command_line(key, text, value):
    got = resolve(attnlab.load_config("default", {**parse_overrides({key: text})}))[key]
    assert (got, type(got)) == (value, type(value))


def test_a_fault_in_a_config_file_names_its_line(tmp_path):
    (path := tmp_path / "mine.py").write_text("def get_config():\n    return 1 / 0\n")
    with pytest.raises(attnlab.UserError, match=r"mine\.py, line 2: ZeroDivisionError"):
        attnlab.load_config(path)


LSTM = {"model__encoder__kind": "lstm", "model__decoder__kind": "lstm"}


TEXT = {"model__encoder__kind": "none", "data__train": "book.txt"}


@pytest.mark.quick_cases(4)
@pytest.mark.parametrize(
    ("others", "key", "value", "remedy"),
    [
        (LSTM, "model.attention.heads", 4, "needs model.decoder.kind=transformer"),
        (LSTM, "model.transformer.norm", "post", "needs model.decoder.kind=transformer"),
        (LSTM, "model.decoder.mixers", "gated_delta", "needs model.decoder.kind=transformer"),
        (LSTM, "model.window.size", 16, "kind=transformer and model.decoder.mixers=window"),
        ({}, "model.window.size", 16, "needs model.decoder.mixers=window"),
        ({}, "model.encoder.bidirectional", False, "needs model.encoder.kind=lstm"),
        ({}, "model.attention.mlp_features", 8, "score=mlp"),
        ({}, "model.transformer.relative_buckets", 8, "positions=relative"),
        ({}, "model.transformer.max_positions", 8, "positions=learned"),
        ({}, "data.window", 8, "needs a language model"),
        ({}, "train.buckets", 2, "needs model.decoder.kind=lstm"),
        ({"data__dev": "dev.tsv"}, "data.hold_out", 8, "held out"),
        (TEXT, "model.encoder.layers", 2, "needs model.encoder.kind=transformer"),
        (TEXT, "data.lexicon", True, "needs a corpus of pairs"),
        (
            {"data__source_tokenizer": "character", "data__target_tokenizer": "character"},
            "data.tokenizer",
            "whitespace",
            "Set data.source_tokenizer or data.target_tokenizer",
        ),
    ],
)
def test_a_setting_that_nothing_reads_is_refused_with_a_remedy(others, key, value, remedy):
    config = attnlab.load_config("transformer", settings(**others) | {key: value})
    with pytest.raises(attnlab.UserError, match=f"^{key}=.* has no effect.*{remedy}"):
        configure(config, needs_corpus=False)


def test_what_a_preset_left_is_no_mistake(caplog):
    configure(attnlab.load_config("bytenet", settings(**TEXT, model__decoder__kind="lstm")))
    assert not caplog.text


def test_a_stored_config_can_be_given_whole():
    stored = json.loads(json.dumps(config_of(**LSTM, data__train="a.tsv").to_dict()))
    (config := attnlab.base_config()).update(stored)
    assert configure(config).model.decoder.kind == "lstm"


def test_the_refusal_reaches_the_user(cli):
    outcome = cli("--config=language_model", "--config.model.decoder.mixers=gated_delta")
    assert "needs model.decoder.kind=transformer" in outcome.refusal


def test_text_gets_no_label_smoothing_unless_asked():
    def smoothing(preset, **own):
        return resolve(attnlab.load_config(preset, settings(**own))).train.label_smoothing

    assert smoothing("transformer", data__train="a.tsv") == 0.1
    assert smoothing("transformer", **TEXT) == smoothing("bench_transformer", **TEXT) == 0
    assert smoothing("transformer", **TEXT, train__label_smoothing=0.1) == 0.1


def test_a_task_that_fixes_a_setting_refuses_another_value():
    with pytest.raises(attnlab.UserError, match=r"train\.metric='bleu' cannot take effect"):
        config_of(data__train="recall/2:train", train__metric="bleu")
