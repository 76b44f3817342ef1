"""No message or file shows the credentials of a URI. The password is made up, and every address is on loopback."""

import base64
import json
import shutil
import subprocess
import sys
import threading
import traceback
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest
from sqlalchemy import make_url

import langdit
from langdit.credentials import has_credentials, without_credentials
from langdit.errors import StoreError
from langdit.tracking import server
from langdit.tracking.locations import connection_uri, tracking_uri
from langdit.training.step import TrainStep
from langdit.workspace.workspace import Workspace
from tests.processes import free_port
from tests.support import FIXTURES, langdit_here, run_folder, run_here, write_sweep

PASSWORDS = [
    "Zebra",
    "Zebra@Zebra",
    "Zebra/Zebra+=",
    "Zebra?Zebra#Zebra",
    "Zebra Zebra",
    "é:'Zebra\"[Zebra]",
    "%40Zebra",
    "2024.Zebra",
]


def files_with_password(folder):
    return [file for file in folder.rglob("*") if file.is_file() and b"zebra" in file.read_bytes().lower()]


@pytest.mark.parametrize("password", PASSWORDS)
@pytest.mark.parametrize("start", ["https://ann", "postgresql+psycopg2://ann@work.test", "redis://", "/cwd/https:/ann"])
def test_a_password_is_taken_out_and_the_rest_stays(start, password):
    scheme = start.partition("ann")[0]
    text = f"at {start}:{password}@db.test:5432/runs?app=a@b, ask bob@work.test"
    assert without_credentials(text) == f"at {scheme}db.test:5432/runs?app=a@b, ask bob@work.test"


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("https://Zebra@git.test/a.git", "https://git.test/a.git"),
        ("mysql://db.test/a?password=Zebra&ssl=1", "mysql://db.test/a?password=***&ssl=1"),
        ("url: /a?X-Amz-Signature=Zebra&api_key=Zebra failed", "url: /a?X-Amz-Signature=***&api_key=*** failed"),
        ("http://a:Zebra@one.test,http://b:Zebra@two.test", "http://one.test,http://two.test"),
    ],
)
def test_tokens(text, expected):
    assert without_credentials(text) == expected


def test_a_databases_password_may_look_like_a_port_and_path(monkeypatch, tmp_path):
    monkeypatch.setenv("MLFLOW_TRACKING_URI", "mysql://ann:123/Zebra@db.test/runs")
    assert tracking_uri(Workspace(tmp_path)) == "mysql://db.test/runs"
    assert make_url(connection_uri(Workspace(tmp_path))).password == "123/Zebra"


@pytest.mark.parametrize(
    "text",
    [
        "s3://bucket/runs@2: denied to ann@work.test",
        "s3://bucket: denied to ann@work.test",
        "sqlite:////home/ann@work.test/a:b@c/mlflow.db",
        "http://[::1]:5000/model@v2",
        "http://host:8000/model@v2, ask ann@work.test",
        "{'a':'https://x.test','b':'ann@x.test'}",
        "ssh://git@git.test/a.git",
        "http://127.0.0.1:5000/#/experiments/1/runs?workflowType=machine_learning&viewStateShareKey=ab12",
    ],
)
def test_text_without_credentials_stays(text):
    assert without_credentials(text) == text
    assert not has_credentials(text)


@pytest.mark.parametrize("scheme", ["http://", ""])
def test_a_piece_of_a_proxys_password_that_a_library_took_for_a_port(scheme, monkeypatch):
    monkeypatch.setenv("HTTPS_PROXY", f"{scheme}ann:Zebra/Okapi@127.0.0.1:1")
    assert without_credentials("Invalid port: 'Zebra'") == "Invalid port: '***'"


@pytest.fixture
def refusing_server():
    """A server that refuses every request. It gives its port, and the logins that it was sent."""
    logins = []

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            logins.append(base64.b64decode(self.headers.get("Authorization", " ").partition(" ")[2]).decode("latin1"))
            self.send_error(401)

        do_POST = do_GET

        def log_message(self, *arguments):
            pass

    with HTTPServer(("127.0.0.1", 0), Handler) as listening:
        threading.Thread(target=listening.serve_forever, args=(0.01,)).start()
        yield listening.server_port, logins
        listening.shutdown()


@pytest.mark.parametrize("password", [*PASSWORDS, "Zebra@Zebra Zebra"])
def test_the_server_still_gets_the_password(password, refusing_server):
    port, logins = refusing_server
    with pytest.raises(langdit.InputError) as raised:
        langdit.analysis.load(f"http://ann:{password}@127.0.0.1:{port}")
    assert set(logins) == {f"ann:{password.replace('%40', '@')}"}
    assert "zebra" not in "".join(traceback.format_exception(raised.value)).lower()


def test_a_tracking_server_that_is_down(tmp_path, scorer, workspace, monkeypatch):
    address = f"127.0.0.1:{free_port()}"
    monkeypatch.setenv("MLFLOW_TRACKING_URI", f"http://ann:Zebra/Zebra@{address}")
    _, running = run_here(write_sweep(tmp_path, scorer, {"train.steps": 2}), "--name", "mine", mirror=True)
    _, _, serving = langdit_here("ui")
    _, _, removing = langdit_here("rm", "mine", "--yes")
    for said in (running, serving, removing):
        assert f"http://{address}" in said
        assert "zebra" not in said.lower()
    assert files_with_password(tmp_path) == []


@pytest.mark.parametrize("password", ["Zebra", "http/127.0"])
def test_the_link_to_a_teams_server(password, workspace, monkeypatch):
    Workspace(workspace).create()  # It has no run, so the server is not asked.
    address = f"127.0.0.1:{free_port()}"
    monkeypatch.setenv("MLFLOW_TRACKING_URI", f"http://ann:{password}@{address}")
    assert langdit_here("ui")[1] == f"http://{address}\n"


def test_a_teams_server_without_a_scheme(workspace, monkeypatch):
    Workspace(workspace).create()
    monkeypatch.setenv("MLFLOW_TRACKING_URI", f"ann:Zebra@127.0.0.1:{free_port()}")
    errors = langdit_here("ui")[2]
    assert "has no scheme" in errors
    assert "Zebra" not in errors


def test_a_database_is_not_on_the_command_line_of_the_ui(workspace, monkeypatch):
    started = []
    monkeypatch.setenv("MLFLOW_TRACKING_URI", "postgresql://ann:Zebra@127.0.0.1/runs")
    monkeypatch.setattr("os.execve", lambda *arguments: started.extend(arguments))
    server.serve(Workspace(workspace), 5000)
    _, words, environment = started
    assert "Zebra" not in " ".join(words)
    assert environment["MLFLOW_BACKEND_STORE_URI"] == "postgresql://ann:Zebra@127.0.0.1/runs"


@pytest.mark.parametrize(
    ("arguments", "expected"),
    [
        (["ladder", "--workspace", "s3://KEY:Zebra/Zebra@bucket/runs"], "AWS_SECRET_ACCESS_KEY"),
        (["ladder", "--workspace", "ftp://ann:Zebra@127.0.0.1/runs"], "ftp://127.0.0.1/runs"),
        (["ladder", "--set", "data.source=https://ann:Zebra@127.0.0.1/a.txt"], "data.source holds"),
        (["ladder", "--set", "eval.metric_options.judge.url=http://127.0.0.1/?token=Zebra"], "environment variable"),
        (["https://ann:Zebra@127.0.0.1/sweep.yaml"], "127.0.0.1/sweep.yaml"),
    ],
)
def test_an_address_that_is_refused(arguments, expected, workspace, monkeypatch):
    monkeypatch.setenv("AWS_ENDPOINT_URL", f"http://127.0.0.1:{free_port()}")
    code, output, errors = langdit_here("sweep", "plan", *arguments)
    assert code == 2
    assert expected in errors
    assert "Zebra" not in output + errors


def test_rays_address(tmp_path, scorer, workspace):
    address = f"127.0.0.1:{free_port()}"
    code, _, errors = langdit_here("sweep", "run", write_sweep(tmp_path, scorer), "--address", f"ann:Zebra@{address}")
    assert code == 2
    assert f"Give {address}" in errors
    assert "Zebra" not in errors


def test_a_stores_error():
    assert str(StoreError("no answer from http://ann:Zebra@s3.test")) == "no answer from http://s3.test"


def test_an_error_in_a_run(tmp_path, scorer, workspace, monkeypatch):
    def fail(*arguments):
        raise ValueError("no answer from https://ann:" + "zebra".title() + "@judge.test")

    monkeypatch.setattr(TrainStep, "step", fail)
    sweep = write_sweep(tmp_path, scorer)
    output, errors = run_here(sweep, expect=1)
    assert "Zebra" not in output + errors + langdit_here("status", sweep, "--json")[1]
    log = workspace / run_folder(workspace, "R1").path / "log.txt"
    assert "ValueError: no answer from https://judge.test" in log.read_text()
    assert not [file for file in workspace.rglob("*") if file.is_file() and b"Zebra" in file.read_bytes()]


def test_a_traceback_of_the_command():
    script = (
        "import langdit.cli as cli, sys\ndef fail(**options): raise KeyError(sys.argv[1])\ncli.app = fail\ncli.main()"
    )
    ended = subprocess.run([sys.executable, "-c", script, "https://ann:Zebra@a.test"], capture_output=True, check=False)
    assert ended.stderr.endswith(b"KeyError: 'https://a.test'\n")


def test_what_an_earlier_release_logged(workspace):
    shutil.copytree(FIXTURES / "format-3" / "workspace", workspace)
    (folder,) = workspace.glob("trials/*")
    aside = shutil.copytree(folder, workspace / "set-aside" / "20260101T000000.000" / folder.name)
    (workspace / "logs").mkdir()
    logs = [workspace / "logs" / "ray-1.log", folder / "log.txt", aside / "log.txt"]
    for log in logs:
        log.write_bytes(b"\xff no answer from http://ann:Zebra@s3.test/a\n")
    state = json.loads((folder / "state.json").read_text())
    (folder / "state.json").write_text(json.dumps(state | {"cause": "http://ann:Zebra@s3.test"}))
    Workspace(workspace)
    assert {log.read_bytes() for log in logs} == {b"\xff no answer from http://s3.test/a\n"}
    migrated = json.loads((folder / "state.json").read_text())
    assert migrated["cause"] == "http://s3.test"
    assert migrated["attempts"] == state["attempts"]
