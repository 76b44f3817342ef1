"""Words such as `auto` and `none` mean what they seem to, or are refused."""

import pytest

from langdit.config.dotted import flatten
from langdit.errors import InputError
from langdit.sweep.planner import plan_sweeps, scale_spec


def value_of(key, word):
    return flatten(scale_spec("laptop", [f"{key}={word}"]))[key]


@pytest.mark.parametrize("key", ["train.clip", "eval.every", "train.stop_at", "data.separator", "data.max_documents"])
def test_a_setting_that_can_be_off(key):
    for word in ("none", "None", "null", "off", "false"):
        assert value_of(key, word) is None
    for word in ("auto", "AUTO", "default", ""):
        with pytest.raises(InputError, match=f"--set: {key}: '{word}': .* or 'none' to turn it off"):
            value_of(key, word)


@pytest.mark.parametrize(
    ("key", "chosen"),
    [
        ("train.decay_from", None),
        ("train.schedule_lr", None),
        ("resources.stall_after", None),
        ("resources.micro_batch", None),
        ("eval.early_samples", None),
        ("eval.steps", []),
        ("model.ff_width", 128),
    ],
)
def test_a_setting_that_is_never_off(key, chosen):
    for word in ("auto", "null"):
        assert value_of(key, word) == chosen
    for word in ("none", "off", "false"):
        with pytest.raises(InputError, match=f"--set: {key}: '{word}': it cannot be turned off"):
            value_of(key, word)


def test_a_data_sets_own_names_stay_names():
    assert value_of("data.config", "default") == "default"
    assert value_of("data.config", "no") == "no"


@pytest.mark.parametrize(
    ("key", "option"),
    [("seed", "--seeds"), ("seeds", "--seeds"), ("train.seed", "--seeds"), ("scale", "--scale"), ("only", "--only")],
)
def test_an_option_that_is_given_as_a_setting(key, option):
    with pytest.raises(InputError, match=f"unknown setting '{key}'. Use {option}"):
        value_of(key, 1)


@pytest.mark.parametrize("line", ["set: {seed: 1}", "grid: {seed: [1, 2]}", "rungs: {R2: {train: {seed: 1}}}"])
def test_a_seed_among_a_files_settings(line, tmp_path):
    (tmp_path / "a.yaml").write_text(f"ladder: {{R1: {{}}}}\n{line}")
    with pytest.raises(InputError, match=r"a\.yaml:2: .*'seeds:' at the top of the sweep file"):
        plan_sweeps([str(tmp_path / "a.yaml")])
