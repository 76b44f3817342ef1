"""Small models, corpora and sweeps for the tests."""

import io
import json
import random
import signal
import subprocess
import sys
import time
from contextlib import ExitStack, redirect_stderr, redirect_stdout
from pathlib import Path
from unittest.mock import patch

import pytest
import torch
import yaml

from langdit.config.dotted import nest
from langdit.config.settings import RunSpec
from langdit.formulations.building import build
from langdit.formulations.language_model import Batch
from langdit.model.randomness import Draws
from langdit.orchestration import in_process
from langdit.orchestration.worker.failures import outcome_of
from langdit.registry import plugin_code
from langdit.training.checkpoint import Checkpoint
from langdit.workspace.run_folders.folder import RunFolder
from langdit.workspace.stores.base import LocalStore
from langdit.workspace.studies.equivalence import experiment_id
from langdit.workspace.studies.record import Study, default_name

ROOT = Path(__file__).parents[1]
FIXTURES = ROOT / "tests" / "fixtures"
CPU = torch.device("cpu")
WORDS = "the union of our people is strong and this congress must act for peace café naïve 和平".split()  # noqa: SIM905

BARE = [
    "ray",
    "mlflow",
    "transformers",
    "tokenizers",
    "datasets",
    "pandas",
    "scipy",
    "pyarrow",
    "rich",
    "typer",
    "filelock",
    "psutil",
    "boto3",
    "huggingface_hub",
]
"""What a bare GPU machine may lack."""

RUNGS = {"R1": {}}
for _name, _change in {
    "R2": {"model.norm": "rms"},
    "R3": {"model.qk_norm": True},
    "R4": {"model.cond_factor": 2},
    "R5": {"shortcut.detach": True},
    "R6": {"shortcut.calibration": "noise"},
    "R7": {"self_cond.gate": "confidence"},
}.items():
    RUNGS[_name] = list(RUNGS.values())[-1] | _change
PLAID = {"formulation.name": "plaid"}
FLM = {"formulation.name": "flm"}
UNIFORM = {"formulation.name": "uniform"}
MASKED = {"formulation.name": "masked"}
AUTOREGRESSIVE = {"formulation.name": "autoregressive"}

TINY = {
    "model.width": 16,
    "model.depth": 1,
    "model.heads": 2,
    "model.cond_width": 8,
    "model.dropout": 0,
    "shortcut.warmup": 2,
    "data.length": 8,
    "data.framing": False,
    "train.steps": 12,
    "train.batch": 8,
    "train.lr": 3e-3,
    "train.warmup": 2,
    "train.ema": 0.9,
    "eval.samples": 6,
    "eval.nfe": 3,
    "eval.nelbo_rows": 8,
    "resources.checkpoint_every": 4,
}


def tiny_spec(*changes):
    flat = dict(TINY)
    for change in changes:
        flat |= change
    return RunSpec.model_validate(nest(flat))


def busy_model(*changes, seed=0, dtype=torch.float64):
    """A model in which no layer is still at zero, so that every path carries signal."""
    model = build(tiny_spec({"model.vocab_rows": 23}, *changes), seed).to(dtype)
    with torch.no_grad():
        for name, parameter in model.named_parameters():
            generator = torch.Generator().manual_seed(sum(name.encode()))
            parameter += 0.1 * torch.randn(parameter.shape, generator=generator)
    return model


def batch_for(model, step=1, seed=0):
    size, length = model.spec.train.batch, model.spec.data.length
    tokens = torch.randint(model.spec.model.vocab_rows, (size, length), generator=torch.Generator().manual_seed(step))
    return Batch(tokens, Draws(seed, step, range(size), CPU), size)


def documents(count=200, seed=0):
    source = random.Random(seed)
    return [f"{number} " + " ".join(source.choices(WORDS, k=12)) for number in range(count)]


def write_corpus(path, count=200):
    path.write_text("\n".join(documents(count)) + "\n", encoding="utf-8")
    return path


def make_scorer(folder, seed=0, rows=300):
    import tokenizers
    from transformers import GPT2Config, GPT2LMHeadModel, PreTrainedTokenizerFast

    model = tokenizers.ByteLevelBPETokenizer()
    model.train_from_iterator(documents(), vocab_size=rows, special_tokens=["<|endoftext|>"], show_progress=False)
    backend = tokenizers.Tokenizer.from_str(model.to_str())
    PreTrainedTokenizerFast(tokenizer_object=backend, eos_token="<|endoftext|>").save_pretrained(folder)
    torch.manual_seed(seed)
    config = GPT2Config(vocab_size=rows, n_positions=48, n_embd=16, n_layer=1, n_head=2, bos_token_id=0, eos_token_id=0)
    config.initializer_range = 0.5
    GPT2LMHeadModel(config).save_pretrained(folder)
    return folder


def write_sweep(folder, scorer, settings=None, name="tiny", **keys):
    """A sweep file at a tiny scale of its own, over a small local corpus."""
    folder.mkdir(parents=True, exist_ok=True)
    if not (folder / "corpus.txt").exists():
        write_corpus(folder / "corpus.txt")
    scale = TINY | {"data.source": "corpus.txt", "eval.scorer": str(scorer)}
    (folder / "mini.yaml").write_text(yaml.safe_dump(scale))
    sweep = {"name": name, "scale": "mini.yaml", "seeds": [1], "set": settings or {}, "ladder": {"R1": {}}} | keys
    path = folder / f"{name}.yaml"
    path.write_text(yaml.safe_dump(sweep, sort_keys=False, allow_unicode=True), encoding="utf-8")
    return path


def forget_plugins():
    plugin_code.deactivate_all()


def command(*arguments):
    return [sys.executable, "-m", "langdit", *map(str, arguments)]


def langdit_process(*arguments, expect=0, **options):
    result = subprocess.run(command(*arguments), capture_output=True, text=True, timeout=900, check=False, **options)
    assert result.returncode == expect, result.stdout + result.stderr
    return result


def langdit_here(*arguments):
    """The command line in this process, for commands that start no Ray. Gives (exit code, output, errors)."""
    from langdit.cli import main

    output, errors = io.StringIO(), io.StringIO()
    handlers = {number: signal.getsignal(number) for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)}
    with (
        patch.object(sys, "argv", ["langdit", *map(str, arguments)]),
        redirect_stdout(output),
        redirect_stderr(errors),
        pytest.raises(SystemExit) as ended,
    ):
        main()
    for number, handler in handlers.items():
        signal.signal(number, handler)
    return ended.value.code, output.getvalue(), errors.getvalue()


class InProcessScheduler(in_process.InProcessScheduler):
    """Stands in for Ray alone, so it tries again where Ray's scheduler would."""

    def __init__(self, workspace, address, demands, bfloat16, note):
        super().__init__(workspace, address, demands, bfloat16)

    def __enter__(self):
        return self

    def __exit__(self, *exception):
        return None

    def needs_another_process(self, job):
        return False

    def failed(self, error, job):
        return outcome_of(error, job)


def run_here(*arguments, expect=0, mirror=False, scheduler=InProcessScheduler):
    """`langdit sweep run` without Ray, and unless asked without MLflow. Gives (output, errors)."""
    with ExitStack() as patches:
        patches.enter_context(patch("langdit.orchestration.session.SchedulerProcess", scheduler))
        if not mirror:
            patches.enter_context(patch("langdit.orchestration.session.BackgroundMirror", lambda *_: ExitStack()))
        code, output, errors = langdit_here("sweep", "run", *arguments)
    assert code == expect, output + errors
    return output, errors


def listed_studies(*options):
    code, output, errors = langdit_here("list", "--json", *options)
    assert code == 0, errors
    return json.loads(output)["studies"]


def shown(*words):
    code, output, errors = langdit_here("show", *words)
    assert code == 0, errors
    return output


def record_study(workspace, plan):
    """Records a plan as a study, without running it."""
    workspace.create()
    study_id = experiment_id(plan)
    times = {"created": time.time(), "last_run": time.time()}
    name = default_name(plan.name, study_id)
    workspace.studies.write(
        Study(id=study_id, name=name, is_named=False, command="", plans=[plan], request=None, **times)
    )


def run_folder(workspace, label):
    (path,) = Path(workspace, "trials").glob(f"{label}-*")
    return RunFolder(LocalStore(Path(workspace)), f"trials/{path.name}")


def evaluation_keys(folder):
    """The keys of a run's evaluations and further metrics, without its probes."""
    return {eval_key for eval_key in folder.eval_keys() if "probe" not in folder.evaluation(eval_key)}


def final_state(folder):
    return Checkpoint.of(folder, folder.checkpoint_steps()[-1]).state()


def logged(folder):
    """Every logged value and evaluation, timings aside."""
    journal = {
        row["step"]: {name: value for name, value in row["values"].items() if name != "train/tokens_per_s"}
        for row in folder.journal.read()
    }
    return journal, {
        eval_key: (folder.evaluation(eval_key)["metrics"], folder.samples(eval_key)) for eval_key in folder.eval_keys()
    }


def assert_identical(one, other):
    torch.testing.assert_close(final_state(one), final_state(other), rtol=0, atol=0)
    assert logged(one) == logged(other)


def assert_equal_up_to_rounding(one, other):
    ours, theirs = final_state(one), final_state(other)
    for part in ("model", "ema"):
        torch.testing.assert_close(ours[part], theirs[part], rtol=1e-3, atol=1e-4)
    (journal, evaluations), (other_journal, other_evaluations) = logged(one), logged(other)
    assert journal.keys() == other_journal.keys()
    for step, values in journal.items():
        assert values == pytest.approx(other_journal[step], rel=1e-3, abs=1e-5)
    assert evaluations.keys() == other_evaluations.keys()
    for eval_key, (metrics, _) in evaluations.items():
        assert metrics == pytest.approx(other_evaluations[eval_key][0], rel=1e-3)
