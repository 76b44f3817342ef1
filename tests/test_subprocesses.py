"""Running a function in a child process."""

import os
import subprocess
import sys

import psutil
import pytest

from langdit.errors import InputError
from langdit.processes import Subprocess, SubprocessDiedError
from tests.processes import wait_for

FUNCTIONS = """
import os, sys, tempfile, time
from langdit.errors import InputError

def double(parent, number):
    print("printed")
    parent.send("started")
    parent.send(parent.receive().upper())
    return 2 * number

def refuse(parent):
    raise InputError("no")

def raise_local_error(parent):
    class Local(Exception):
        pass
    raise Local("odd")

def complain(parent):
    print("retrying https://ann:s3cret@hub.test/a", file=sys.stderr)

def die(parent):
    os._exit(7)

def sleep(parent, mark):
    tempfile.mkdtemp()
    parent.send("started")
    time.sleep(600)

def stop_in_order(parent, mark):
    tempfile.mkdtemp()
    parent.send("started")
    parent.wants_stop.wait()
    time.sleep(0.2)
    open(mark, "w").close()
"""
SCRIPT = """
import sys, time
import child_functions
from langdit.processes import Subprocess

name, mark = sys.argv[1:]
child = Subprocess(getattr(child_functions, name), mark, stops_itself=name == "stop_in_order")
child.receive()
print(child.pid, flush=True)
time.sleep(600)
"""


@pytest.fixture
def functions(tmp_path, monkeypatch):
    (tmp_path / "child_functions.py").write_text(FUNCTIONS)
    monkeypatch.setenv("PYTHONPATH", str(tmp_path), prepend=os.pathsep if "PYTHONPATH" in os.environ else None)
    monkeypatch.syspath_prepend(tmp_path)
    import child_functions

    yield child_functions
    del sys.modules["child_functions"]


def is_alive(pid):
    try:
        return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


def test_messages_go_both_ways_and_prints_go_to_standard_error(functions, capfd):
    messages = []
    with Subprocess(functions.double, 21) as child:
        child.send("hello")
        assert child.result(messages.append) == 42
    assert messages == ["started", "HELLO"]
    printed = capfd.readouterr()
    assert printed.out == ""
    assert printed.err == "printed\n"


@pytest.mark.parametrize(
    ("name", "kind", "message"),
    [
        ("refuse", InputError, "no"),
        ("raise_local_error", RuntimeError, "Local: odd"),
        ("die", SubprocessDiedError, "7"),
    ],
)
def test_an_error_or_a_death_is_raised_in_the_parent(name, kind, message, functions):
    with Subprocess(getattr(functions, name)) as child, pytest.raises(kind) as raised:
        child.result()
    assert str(raised.value) == message


def test_what_a_child_writes_to_standard_error_has_no_credentials(functions, capfd):
    with Subprocess(functions.complain) as child:
        child.result()
    assert capfd.readouterr().err == "retrying https://hub.test/a\n"


@pytest.fixture
def temporary(tmp_path, monkeypatch):
    folder = tmp_path / "temporary"
    folder.mkdir()
    monkeypatch.setenv("TMPDIR", str(folder))
    monkeypatch.setattr("tempfile.tempdir", None)
    return folder


def test_leaving_the_block_kills_the_child(functions, temporary):
    with Subprocess(functions.sleep, None) as child:
        child.receive()
        assert not child.has_answered(0.1)
    assert not is_alive(child.pid)
    assert list(temporary.iterdir()) == []


@pytest.mark.parametrize("name", ["sleep", "stop_in_order"])
def test_the_child_ends_when_its_parent_is_killed(name, functions, tmp_path, temporary):
    """The script has no `__main__` guard, so a child that imported it would never answer."""
    (tmp_path / "script.py").write_text(SCRIPT)
    mark = tmp_path / "stopped"
    with subprocess.Popen([sys.executable, tmp_path / "script.py", name, mark], stdout=subprocess.PIPE) as parent:
        child_pid = int(parent.stdout.readline())
        parent.kill()
    wait_for(lambda: not is_alive(child_pid), "the child to end", 60)
    assert mark.exists() == (name == "stop_in_order")
    assert list(temporary.iterdir()) == []
