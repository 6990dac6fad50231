import pytest

import attnlab
from attnlab.config.presets import preset_names
from attnlab.config.resolve import parse_value, resolve
from attnlab.models.build import build_blueprint
from tests.support import config_of


@pytest.mark.parametrize("name", preset_names())
def test_each_preset_builds_and_follows_its_steps(name):
    config = resolve(attnlab.load_config(name, {"train.steps": 50}))
    assert config.train.warmup_steps == 5
    assert build_blueprint(config, None, 100).parameter_count > 0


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
    got = resolve(attnlab.load_config("default", {key: parse_value(key, text)}))[key]
    assert (got, type(got)) == (value, type(value))


def test_a_fault_in_a_config_file_names_its_line(tmp_path):
    (path := tmp_path / "mine.py").write_text("def get_config():\n    return 1 / 0\n")
    with pytest.raises(attnlab.UserError, match=r"mine\.py, line 2: ZeroDivisionError"):
        attnlab.load_config(path)
