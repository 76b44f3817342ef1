"""Bad input ends with code 2 and one message that names file, line, setting and fix, before anything trains."""

import json

import pytest

from tests.support import langdit_here, run_here, write_sweep

LADDER = "ladder:\n  R1: {}\n"
BOMB = "a: &a [x, x, x, x, x, x, x, x, x]\n" + "".join(
    f"{name}: &{name} [{', '.join([f'*{before}'] * 9)}]\n" for before, name in zip("abcdefgh", "bcdefghi", strict=True)
)
FILES = {
    "misspelt key": ("sedes: [1]\n" + LADDER, 1, ["sedes", "Did you mean 'seeds'?"]),
    "misspelt setting": (LADDER + "  R2: {model.nrom: rms}", 3, ["model.nrom", "Did you mean 'model.norm'?"]),
    "misspelt group": (LADDER + "set:\n  trian:\n    lr: 1", 5, ["trian.lr", "Did you mean 'train.lr'?"]),
    "misspelt empty group": (LADDER + "set:\n  modle: {}", 4, ["modle", "Did you mean 'model'?"]),
    "grouped digits": (LADDER + "set:\n  eval.steps: 1,500", 4, ["one number or two", "1500", "[1, 500]"]),
    "misspelt part": (LADDER + "  R2: {model.norm: rsm}", 3, ["model.norm", "Did you mean 'rms'?"]),
    "misspelt word": (LADDER + "set: {train.decay: cosin}", 3, ["train.decay", "Did you mean 'cosine'?"]),
    "misspelt formulation": (LADDER + "set: {formulation.name: plad}", 3, ["Did you mean 'plaid'?"]),
    "another formulation's setting": (LADDER + "set: {formulation.gamma_0: 1}", 3, ["formulation.gamma_0"]),
    "misspelt scale": (LADDER + "scale: lapto", 3, ["Did you mean 'laptop'?"]),
    "misspelt rung": (LADDER + "removal: [R11]", 3, ["Did you mean 'R1'?"]),
    "misspelt variant key": (LADDER + "variants:\n  v: {form: R1}", 4, ["Did you mean 'from'?"]),
    "removed setting": (LADDER + "set: {eval.nelbo_estimator: 1}", 3, ["unknown setting 'eval.nelbo_estimator'"]),
    "setting outside set": (LADDER + "train.lr: 1", 3, ["set:"]),
    "not a number": (LADDER + "set: {train.steps: many}", 3, ["train.steps", "whole number"]),
    "negative": (LADDER + "set: {train.lr: -1}", 3, ["train.lr", "greater than 0"]),
    "group as a value": (LADDER + "set: {model: big}", 3, ["model.width"]),
    "duplicate key": (LADDER + "  R1: {}", 3, ["duplicate key 'R1'", "bad.yaml:2"]),
    "duplicate setting": (LADDER + "set:\n  train.lr: 1\n  train: {lr: 2}", 5, ["duplicate", "train.lr"]),
    "duplicate seed": (LADDER + "seeds: [1, 2, 1]", 3, ["duplicate seed 1"]),
    "duplicate grid value": (LADDER + "grid: {train.lr: [1e-3, 0.001]}", 3, ["twice"]),
    "idle rung": (LADDER + "  R2: {model.norm: layer}", 3, ["R2 changes nothing"]),
    "twins": (
        LADDER + "variants:\n  a: {set: {train.lr: 1}}\n  b: {set: {train.lr: 1.0}}",
        5,
        ["b has the same", "as a"],
    ),
    "heads": (LADDER + "set: {model.heads: 5}", 3, ["model.heads (5)", "model.width (32)", "Try model.heads: 4"]),
    "evaluation past the end": (LADDER + "set: {eval.steps: [5k]}", 3, ["eval.steps", "5000", "2000"]),
    "detached Plaid": ("set: {formulation.name: plaid}\n" + LADDER + "  R2: {shortcut.detach: true}", 4, ["Plaid"]),
    "calibrated Plaid": (LADDER + "set: {formulation.name: plaid, shortcut.calibration: noise}", 3, ["Plaid"]),
    "fixed gate without a value": (LADDER + "  R2: {self_cond.gate: fixed}", 3, ["self_cond.value"]),
    "file in a circle": ("name: x\nladder: bad.yaml", 2, ["circle"]),
    "variants in a circle": ("variants:\n  a: {from: b}\n  b: {from: a}", 2, ["circle", "a -> b -> a"]),
    "parent of another shape": (
        LADDER + "  R2: {model.depth: 3, train.continue_from: {variant: R1, step: 5}}",
        3,
        ["model.depth"],
    ),
    "unmatchable": (
        LADDER + "variants:\n  v: {from: R1, match: {parameters: R1, by: train.batch}}",
        4,
        ["do not grow"],
    ),
    "match blocked by a step": (
        "ladder: ladder\nset: {eval.steps: 2000}\nvariants:\n  v: {from: R1, match: {flops: R7, by: train.steps}}",
        4,
        ["no train.steps gives the flops of R7", "eval.steps"],
    ),
    "odd escape": (LADDER + 'set: {data.source: "a\\0b"}', 3, ["single quotes"]),
    "no such user": (LADDER + "set: {data.source: ~nobody-at-all/a.txt}", 3, ["no file"]),
    "escaping sweep name": ("name: ../../x\n" + LADDER, 1, ["leave the workspace"]),
    "escaping rung name": ("ladder:\n  /etc/x: {}", 2, ["leave the workspace"]),
    "missing corpus": (LADDER + "set: {data.source: absent.txt}", 3, ["absent.txt", "no file"]),
    "missing plugin": (LADDER + "plugins: [absent.py]", 3, ["absent.py"]),
    "tabs": ("ladder:\n\tR1: {}", 2, ["spaces"]),
    "python tag": (LADDER + "name: !!python/object/apply:os.getcwd []", 3, ["tag"]),
    "empty": ("", 1, ["empty"]),
    "nothing to run": ("name: x", 1, ["nothing to run"]),
    "alias bomb": (BOMB, None, ["limit of 50,000"]),
    "alias in itself": ("set: &a {x: *a}", 1, ["limit"]),
    "huge": ("# padding\n" * 30_000, None, ["limit of 256 KiB"]),
    "too many runs": (
        LADDER + f"grid: {{train.steps: {list(range(1, 300))}, train.batch: {list(range(1, 300))}}}",
        3,
        ["limit of 5,000"],
    ),
}


def refused(*arguments):
    code, output, errors = langdit_here(*arguments)
    assert code == 2, errors
    assert output == ""
    return errors


@pytest.mark.parametrize("name", FILES)
def test_sweep_file(name, tmp_path, workspace):
    text, line, expected = FILES[name]
    (tmp_path / "bad.yaml").write_text(text)
    message = refused("sweep", "run", tmp_path / "bad.yaml")
    place = f"bad.yaml:{line}:" if line else "bad.yaml:"
    for part in (place, *expected):
        assert part in message
    assert not workspace.exists()


@pytest.mark.parametrize(
    ("arguments", "expected"),
    [
        (["ladr"], "Did you mean 'ladder'?"),
        (["ladder", "--set", "model.norm=rms"], "R2 also sets it"),
        (["ladder", "--set", "train.lr"], "key=value"),
        (["ladder", "--set", "eval.steps=1,500"], "one number or two"),
        (["ladder", "--set", "resources.keep=500,1,000"], "one number or two"),
        (["ladder", "--only", "R8"], "no variant 'R8'"),
        (["ladder", "--retrain", "R8"], "no variant 'R8'"),
        (["ladder", "--seeds", "1,x"], "--seeds"),
        (["ladder", "--set", "resources.workers=32", "--set", "resources.threads=512"], "Lower resources.workers"),
        (["ladder", "--set", "resources.workers=2", "--set", "resources.launcher=direct"], "one CPU worker"),
        (["ladder", "--workspace", "ftp://x"], "s3://"),
    ],
)
def test_command_line(arguments, expected, workspace):
    assert expected in refused("sweep", "run", *arguments)


def test_no_gpu(workspace, monkeypatch):
    monkeypatch.setattr("torch.cuda.device_count", lambda: 0)
    assert "has no GPU" in refused("sweep", "run", "ladder", "--scale", "paper")


def test_scales_in_a_circle(tmp_path):
    (tmp_path / "a.yaml").write_text("base: b.yaml")
    (tmp_path / "b.yaml").write_text("base: a.yaml")
    assert "a.yaml -> b.yaml -> a.yaml" in refused("sweep", "plan", "ladder", "--scale", tmp_path / "a.yaml")


@pytest.mark.parametrize(
    ("name", "content", "expected"),
    [
        ("c.jsonl", b'{"texts": "a"}\n', ["c.jsonl:1", "Did you mean 'texts'?"]),
        ("c.csv", b"id;body\n1;a\n", ["c.csv:1", "data.text_column", "body"]),
        ("c.txt", b"\n \n", ["is empty"]),
        ("c.txt", b"just this\n", ["too small"]),
        ("c.txt", b"fine\ncaf\xe9\n", ["c.txt:2", "UTF-8"]),
    ],
)
def test_corpus(name, content, expected, tmp_path, scorer, workspace):
    (tmp_path / name).write_bytes(content)
    message = refused("sweep", "run", write_sweep(tmp_path, scorer, {"data.source": name}))
    for part in expected:
        assert part in message
    assert not (workspace / "trials").exists()


@pytest.mark.parametrize("key", ["eval.scorer", "data.tokenizer"])
@pytest.mark.parametrize("value", ["nobody/nothing", "./absent", "./hollow"])
def test_model_that_cannot_be_had(key, value, tmp_path, scorer, workspace, monkeypatch):
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    (tmp_path / "hollow").mkdir()
    (tmp_path / "hollow" / "config.json").write_text("{}")
    message = refused("sweep", "run", write_sweep(tmp_path, scorer, {key: value}))
    assert "tiny.yaml:6" in message
    assert key in message
    assert not (workspace / "trials").exists()


def test_too_few_vocabulary_rows(tmp_path, scorer, workspace):
    assert "257 ids" in refused("sweep", "run", write_sweep(tmp_path, scorer, {"model.vocab_rows": 100}))


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-be", "utf-32"])
@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
def test_ordinary_files_just_work(encoding, newline, tmp_path, workspace):
    def plan(path):
        code, output, errors = langdit_here("sweep", "plan", path, "--json")
        assert code == 0, errors
        return [(run["variant"], run["seed"], run["run_id"]) for run in json.loads(output)["runs"]]

    typed = (
        "name: café\n\nseeds: 042, 7\nset:\n  train: {lr: 3e-4, steps: 250_000, stop_at: 50k}\n\n"
        "ladder:\n  no:\n  2024: {model.norm: RMS, model.qk_norm: Yes}\n"
    )
    strict = {
        "seeds": [42, 7],
        "set": {"train.lr": 0.0003, "train.steps": 250000},
        "ladder": {"no": {}, "2024": {"model.norm": "rms", "model.qk_norm": True}},
    }
    (tmp_path / "my sweep é.yaml").write_bytes(typed.replace("\n", newline).encode(encoding))
    (tmp_path / "strict.yaml").write_text(json.dumps(strict))
    assert plan(tmp_path / "my sweep é.yaml") == plan(tmp_path / "strict.yaml")


def test_a_budget_that_repeats_the_corpus_is_warned_of(tmp_path, scorer, workspace):
    path = write_sweep(tmp_path, scorer, {"data.max_documents": 20, "train.batch": 100})
    assert "repeats the corpus" in run_here(path)[1]
