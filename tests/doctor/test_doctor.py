"""The doctor passes a sound machine, and each of its checks can fail."""

import json
import os
import sys
import time
from functools import partial

import pytest
import torch

from langdit import doctor
from langdit.doctor import agreement, machine
from langdit.doctor.check import Check, check_in_subprocess
from langdit.errors import InputError
from langdit.model import products
from langdit.model.head import blocked
from langdit.model.randomness import Draws
from langdit.sweep.planner import scale_spec
from tests.support import BARE, CPU, ROOT, langdit_here

FORMULATIONS = ["langflow", "plaid", "flm", "uniform", "masked", "autoregressive"]
NAMES = ["driver", "bfloat16", "compiler", "memory", "randomness", "exchange", *FORMULATIONS, "speed"]


@pytest.mark.slow
def test_a_bare_machine_without_a_compiler_gets_every_other_answer(tmp_path, start):
    # Every process that the doctor starts reads this first.
    (tmp_path / "sitecustomize.py").write_text(f"import sys; sys.modules.update(dict.fromkeys({BARE!r}))")
    arguments = f'"$0" -m langdit.doctor --device cpu --json --set resources.compile=true > "{tmp_path}/report.json"'
    started = start(
        ["sh", "-c", arguments, sys.executable], {"PYTHONPATH": f"{tmp_path}{os.pathsep}{ROOT}", "CXX": "no-such-g++"}
    )
    assert "FAILED compiler" in started.finish(expect=1)
    checks = {check["name"]: check for check in json.loads((tmp_path / "report.json").read_text())["checks"]}
    assert {name: check["ok"] for name, check in checks.items()} == {name: name != "compiler" for name in NAMES}
    assert "needs no-such-g++" in checks["compiler"]["detail"]
    assert "tokens/s with a micro-batch of 32" in checks["speed"]["detail"]


@pytest.mark.slow
def test_a_working_compiler_passes():
    assert "torch.compile works" in machine.compiler(CPU)


@pytest.mark.skipif(torch.cuda.is_available(), reason="needs a machine without a GPU")
def test_without_a_driver_it_says_so_and_passes_nothing():
    code, output, _ = langdit_here("doctor", "--device", "cuda", "--json")
    checks = json.loads(output)["checks"]
    assert code == 1
    assert [check["name"] for check in checks if not check["ok"]] == NAMES
    assert f"torch {torch.__version__}" in checks[0]["detail"]


@pytest.mark.parametrize("arguments", [["--device", "tpu"], ["--scale", "lapto"], ["--set", "model.widht=8"]])
def test_bad_input_is_no_failed_check(arguments):
    assert langdit_here("doctor", *arguments)[0] == 2


def test_it_exits_with_zero_when_all_is_well(monkeypatch):
    monkeypatch.setattr(doctor, "checks", lambda spec: [Check("driver", True, "[bold]as it is[/bold]")])
    code, output, _ = langdit_here("doctor", "--device", "cpu")
    assert code == 0
    assert output.split()[-5:] == ["ok", "driver", "[bold]as", "it", "is[/bold]"]


@pytest.mark.parametrize(
    ("call", "seconds", "expected"),
    [
        (partial(os._exit, 7), 120, "died with code 7"),
        (partial(time.sleep, 600), 0.1, "did not end"),
        (partial(int, "x"), 120, "ValueError"),
    ],
)
def test_a_check_that_dies_hangs_or_raises_is_a_failed_check(call, seconds, expected):
    (check,) = check_in_subprocess({"any": call}, seconds)
    assert not check.ok
    assert expected in check.detail


def test_products_that_round_their_result_fail(monkeypatch):
    monkeypatch.setattr(machine, "add_product", lambda *operands: products.add_product(*operands).bfloat16())
    for check in (machine.driver, machine.bfloat16):
        with pytest.raises(InputError, match="product is off by"):
            check(CPU)


def test_rows_that_share_their_noise_fail(monkeypatch):
    row = torch.randn(2**18)
    monkeypatch.setattr(Draws, "normal", lambda self, *_: row.expand(len(self.rows), -1))
    with pytest.raises(InputError, match="covariance is off"):
        machine.randomness(CPU)


def test_a_model_beyond_the_memory_fails():
    with pytest.raises(InputError, match="needs up to"):
        machine.memory(scale_spec("laptop", ["model.width=65536", "model.depth=64"]), CPU)


@pytest.mark.parametrize("name", FORMULATIONS)
def test_a_gradient_that_is_one_percent_off_fails(name, monkeypatch):
    initialise = blocked.BlockedVocabulary.__init__

    def with_a_wrong_gradient(self, head, *arguments, **options):
        initialise(self, head, *arguments, **options)
        head.bias.register_hook(lambda gradient: 1.01 * gradient)

    monkeypatch.setattr(blocked.BlockedVocabulary, "__init__", with_a_wrong_gradient)
    with pytest.raises(InputError, match=r"gradient of network\.head\.bias in fp32"):
        agreement.agreement(name, CPU, False, False)


@pytest.mark.parametrize(("name", "method"), [("langflow", "argmax"), ("masked", "draw")])
def test_wrong_samples_fail(name, method, monkeypatch):
    right = getattr(blocked.BlockedVocabulary, method)
    monkeypatch.setattr(blocked.BlockedVocabulary, method, lambda *arguments: right(*arguments) // 2 * 2)
    with pytest.raises(InputError, match="of the tokens sampled in fp32"):
        agreement.agreement(name, CPU, False, False)
