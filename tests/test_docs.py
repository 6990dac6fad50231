import re

import pytest

from attnlab import conformance
from attnlab.model import Model
from attnlab.models.build import all_settings
from attnlab.runs.config import resolve
from attnlab.studies.design import variant_config, variant_settings
from tests.support import ROOT, require_hub_model

PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
INSIDE, TUTORIAL = ROOT / "docs/inside.md", ROOT / "docs/tutorial.md"
PLUGIN_SETTINGS = [
    "model.smeared.first_logit",
    "model.cosine.sharpness",
    "model.local.radius",
]


def _examples(page):
    return re.findall(r"^```python\n(.*?)^```", page.read_text("utf-8"), re.MULTILINE | re.DOTALL)


def _run(examples):
    names = {"__name__": "example"}
    for example in examples:
        exec(compile(example, "example", "exec"), names)
    return names


@pytest.mark.slow
@pytest.mark.parametrize(
    "page",
    [page for page in PAGES if _examples(page) and page not in (INSIDE, TUTORIAL)],
    ids=lambda page: page.name,
)
def test_python_examples_run(page, tmp_path, monkeypatch, own_registries):
    monkeypatch.chdir(tmp_path)
    names = _run(_examples(page))
    if "loss" in names:  # the manual's own training loop
        assert names["loss"](names["params"]) < 0.9 * names["loss"](names["model"].params)
    if "get_config" in names:
        resolve(names["get_config"]())
    if "get_study" in names:
        for settings in variant_settings(study := names["get_study"](), False, {}).values():
            resolve(variant_config(study, settings))


@pytest.mark.slow
def test_the_tutorial(cli, tmp_path, monkeypatch, own_registries):
    monkeypatch.chdir(tmp_path)
    mixer, study, recurrence = _examples(TUTORIAL)
    (tmp_path / "smeared.py").write_text(mixer)
    (tmp_path / "smearing.py").write_text(study)
    assert len(cli("study", "--config=smearing.py", "--dry_run").runs) == 6

    def cases(code):
        _run([code])
        found = conformance.cases("smeared")
        return {case.check: case for case in found if case.model.endswith("rotary")}

    checks = "packed_equals_unpacked", "step_equals_full_pass"
    right = cases(mixer)
    assert {right[check].run() for check in checks} == {"passed"}
    wrong = cases(mixer.replace('call.shift("k", k)', "jnp.roll(k, 1, axis=2)"))
    for check in checks:
        with pytest.raises(AssertionError):
            wrong[check].run()
    _run([recurrence])
    assert {case.run() for case in conformance.cases("two_gates", quick=True)} == {"passed"}


@pytest.mark.slow
def test_the_readmes_mixer_is_sound_and_its_command_starts(
    cli, tmp_path, monkeypatch, own_registries
):
    monkeypatch.chdir(tmp_path)
    (mixer,) = _examples(readme := ROOT / "README.md")
    (tmp_path / "fading.py").write_text(mixer)
    (command,) = re.findall(r"^\$ attnlab (.*)", readme.read_text("utf-8"), re.MULTILINE)
    assert len(cli(*command.split(), "--dry_run").runs) == 12
    _run([mixer])
    assert {case.run() for case in conformance.cases("fading", quick=True)} == {"passed"}


@pytest.mark.slow
@pytest.mark.hub
def test_gpt2s_circuit_and_its_induction_heads(cli, tmp_path, monkeypatch):
    require_hub_model("openai-community/gpt2", "tokenizer.json")
    monkeypatch.chdir(tmp_path)
    assert cli("import", "--model=openai-community/gpt2").status == 0
    names = _run(_examples(INSIDE)[:-1])
    # As shares of the gap, from patching in transformers.
    for head, share in {"10.7": -0.29, "8.10": 0.20, "8.6": 0.15, "9.9": 0.12}.items():
        assert f"decoder:{head}" in names["circuit"]
        assert names["effects"][f"decoder:{head}"] / names["gap"] == pytest.approx(share, abs=0.01)
    assert set(names["induction_heads"]) == {
        f"decoder:{h}" for h in ("5.5", "6.9", "7.10", "5.1", "7.2")
    }
    whole, without, control = names["losses"]
    assert max(whole, control) < 0.5 < 3 < without


@pytest.mark.slow
def test_an_induction_head_forms(tmp_path, monkeypatch, optimised):
    monkeypatch.chdir(tmp_path)
    history = _run(["import numpy as np, attnlab", _examples(INSIDE)[-1]])["history"]
    assert max(history[100]) < 0.3 < 0.7 < min(history[600])


@pytest.mark.parametrize("page", ["README.md", "CHANGELOG.md"])
def test_links_exist(page):
    """`mkdocs build --strict` checks the links of the other pages."""
    text = (ROOT / page).read_text("utf-8")
    for name, anchor in re.findall(r"\]\((?!https:)([^)#]*)#?([^)]*)\)", text):
        target = ROOT / (name or page)
        assert target.exists()
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text("utf-8"), re.MULTILINE)
            words = [re.sub(r"[^\w -]", "", heading.lower()) for heading in headings]
            assert anchor in [heading.replace(" ", "-") for heading in words]


def test_the_contents_list_every_page():
    text = (ROOT / "docs/index.md").read_text("utf-8")
    assert {page.name for page in PAGES if f"({page.name})" not in text} == {
        "README.md",
        "index.md",
    }


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_mentioned_settings_exist(page):
    text = page.read_text("utf-8")
    keys = re.findall(r"(?:`|--config\.)((?:data|train|search|model)\.[a-z0-9_.]+)(?=[`=])", text)
    keys = [key for key in keys if not hasattr(Model, key.removeprefix("model."))]
    keys = [key for key in keys if not key.endswith(".py")]
    known = [*all_settings(), *PLUGIN_SETTINGS]
    assert not [key for key in keys if not any(f"{one}.".startswith(f"{key}.") for one in known)]
