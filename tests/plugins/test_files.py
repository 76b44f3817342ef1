"""What a plugin reads is part of its identity and travels with it, or else it is refused."""

import json
import os
import shutil
import sys
import tempfile
from pathlib import Path

import jsonschema
import numpy as np
import pytest
import torch
from safetensors.torch import save_file

import langdit
from langdit.config.schema import sweep_schema
from langdit.config.settings import RunSpec
from langdit.formulations.building import counted_cost
from langdit.registry.plugin_code import deactivate_all
from langdit.sweep.counting import count_in_subprocess
from langdit.sweep.planner import plan_sweeps
from langdit.values import fingerprint
from tests.plugins.support import FEED_FORWARD, HEADER, planned, stored_token_ids
from tests.support import FIXTURES, final_state, langdit_here, langdit_process, run_folder, run_here, write_sweep

IMPORTS = "import numpy as np\nfrom pathlib import Path\n"
METRIC = "@plugins.metric('mine', better='lower')\ndef mine(samples):\n    return VALUE\n"
LAYER = f"""{FEED_FORWARD}\
        self.gain = VALUE
        self.register_buffer("seen", torch.tensor(self.gain))

    def forward(self, h):
        return self.gain * super().forward(h)
"""
READERS = {
    "table.txt": "float(open(PATH).read())",
    "table.csv": "float(np.loadtxt(PATH))",
    "table.npy": "float(np.load(PATH, mmap_mode='r')[0])",
    "table.pt": "float(plugins.named('table', torch.load, PATH))",
    "table.bin": "float(torch.from_file(str(PATH), size=1))",
    "table.safetensors": "float(__import__('safetensors.torch').torch.load_file(PATH)['table'])",
    "other.safetensors": "float(__import__('safetensors').safe_open(PATH, 'np').get_tensor('table')[0])",
}


def write_tables(folder, value):
    folder.mkdir(exist_ok=True)
    table = torch.tensor([float(value)])
    for name in ("table.txt", "table.csv"):
        (folder / name).write_text(str(value))
    np.save(folder / "table.npy", table.numpy())
    torch.save(table, folder / "table.pt")
    table.numpy().tofile(folder / "table.bin")
    for name in ("table.safetensors", "other.safetensors"):
        save_file({"table": table}, folder / name)


def reading(name, path="Path(__file__).parent / NAME"):
    return READERS[name].replace("PATH", f"({path})").replace("NAME", repr(name))


@pytest.fixture
def sweep_of(tmp_path, scorer):
    """Writes a sweep that lists `entries`, beside the given sources and tables that hold 2."""
    write_tables(tmp_path, 2)

    def write(sources, entries, settings=None, **keys):
        for name, source in sources.items():
            (tmp_path / name).parent.mkdir(exist_ok=True)
            (tmp_path / name).write_text(HEADER + IMPORTS + source)
        return write_sweep(tmp_path, scorer, settings, plugins=entries, **keys)

    return write


def loaded(sweep):
    """The module of a sweep's last plugin."""
    (plan,) = plan_sweeps([str(sweep)])
    return sys.modules[plan.plugins[-1].module]


def digest(sweep):
    return plan_sweeps([str(sweep)])[0].plugins[-1].digest


def move_to_another_machine(tmp_path, monkeypatch):
    deactivate_all()
    monkeypatch.setenv("LANGDIT_CACHE", tempfile.mkdtemp(dir=tmp_path))


@pytest.mark.parametrize("name", READERS)
@pytest.mark.parametrize("place", ["beside", "working folder", "absolute"])
def test_an_undeclared_file_is_refused_and_the_advice_works(name, place, sweep_of, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    paths = {"beside": "Path(__file__).parent / NAME", "working folder": "NAME", "absolute": repr(f"{tmp_path}/{name}")}
    with pytest.raises(langdit.InputError, match=r"idea\.py:6: .*plugins: \[\{path: idea\.py, files: \["):
        loaded(sweep_of({"idea.py": f"VALUE = {reading(name, paths[place])}"}, ["idea.py"]))
    assert loaded(sweep_of({"idea.py": f"VALUE = {reading(name)}"}, [{"path": "idea.py", "files": name}])).VALUE == 2


def test_a_declared_file_is_not_read_where_it_can_be_edited(sweep_of, tmp_path):
    source = f"open({str(tmp_path / 'table.txt')!r})"
    with pytest.raises(langdit.InputError, match=r'Path\(__file__\).parent / "table.txt"'):
        loaded(sweep_of({"idea.py": source}, [{"path": "idea.py", "files": "table.txt"}]))


def test_a_fallback_does_not_hide_an_undeclared_file(sweep_of):
    with pytest.raises(langdit.InputError, match=r"files: \[table.txt\]"):
        loaded(sweep_of({"idea.py": f"try:\n    {reading('table.txt')}\nexcept OSError:\n    pass"}, ["idea.py"]))


@pytest.mark.parametrize(
    ("source", "settings", "code"),
    [
        (LAYER, {"model.ff": "mine"}, 2),
        (LAYER.replace("VALUE", "1").replace("return self.gain", "return VALUE"), {"model.ff": "mine"}, 2),
        ("plugins.sampler('mine')(lambda *arguments: VALUE)", {"eval.sampler": "mine"}, 1),
        (METRIC, {"eval.metrics": "mine"}, 1),
    ],
    ids=["init", "forward", "sampler", "metric"],
)
def test_a_later_read_is_refused_too(source, settings, code, sweep_of, tmp_path, workspace):
    source = source.replace("VALUE", reading("table.safetensors", repr(str(tmp_path / "table.safetensors"))))
    errors = run_here(sweep_of({"idea.py": source}, ["idea.py"], settings), expect=code)[1]
    assert "files: [table.safetensors]" in " ".join(errors.split())


def test_a_temporary_file_does_not_open_its_folder_to_the_plugin(sweep_of, tmp_path):
    source = f"import tempfile\ntempfile.NamedTemporaryFile(dir={str(tmp_path)!r})\nopen('{tmp_path}/table.txt')"
    with pytest.raises(langdit.InputError, match=r"files: \[table.txt\]"):
        loaded(sweep_of({"idea.py": source}, ["idea.py"]))


def test_libraries_read_their_own_files_and_a_plugin_those_that_it_has_made(sweep_of):
    source = """
import importlib.metadata, importlib.resources, tempfile, traceback, zoneinfo
importlib.metadata.version("torch"), traceback.format_stack(), zoneinfo.ZoneInfo("Asia/Tokyo"), open(__file__).read()
VALUE = importlib.resources.files("torch").joinpath("version.py").read_text()
with tempfile.TemporaryDirectory() as folder:
    torch.save(torch.ones(1), f"{folder}/mine.pt")
    torch.load(f"{folder}/mine.pt")
"""
    assert torch.__version__ in loaded(sweep_of({"idea.py": source}, ["idea.py"])).VALUE


@pytest.mark.parametrize(
    ("source_file", "entry", "path"),
    [
        ("idea.py", {"path": "idea.py", "files": ["data"]}, "Path(__file__).parent / 'data' / NAME"),
        (
            "lab/idea.py",
            {"path": "lab/idea.py", "files": "data/table.txt"},
            "Path(__file__).parents[1] / 'data' / NAME",
        ),
        (
            "data/idea.py",
            {"path": "data/idea.py", "files": "table.csv, data/table.txt"},
            "Path(__file__).with_name(NAME)",
        ),
        ("data/idea.py", {"path": "data.idea", "files": "data/table.txt"}, "Path(__file__).with_name(NAME)"),
        ("lab/idea.py", {"path": "lab/idea.py", "files": "HERE/data/table.txt"}, "Path(__file__).with_name(NAME)"),
    ],
    ids=["folder", "above", "beside", "package", "absolute"],
)
def test_a_declared_file_keeps_its_place_and_is_in_the_identity(source_file, entry, path, sweep_of, tmp_path):
    entry = json.loads(json.dumps(entry).replace("HERE", str(tmp_path)))
    jsonschema.validate({"plugins": ["other.py", entry]}, sweep_schema())
    sweep = sweep_of({source_file: f"VALUE = {reading('table.txt', path)}"}, [entry])
    digests = []
    for value in (3, 4, 3):
        write_tables(tmp_path / "data", value)
        assert value == loaded(sweep).VALUE
        digests.append(digest(sweep))
    assert digests[0] != digests[1]
    assert digests[0] == digests[2]


@pytest.mark.parametrize(
    ("entry", "expected"),
    [
        ({"path": "idea.py", "file": "table.txt"}, r"yaml:\d\d?: unknown key 'file'. Did you mean 'files'"),
        ({"files": "table.txt"}, "plugins.path"),
        ({"path": "idea.py", "files": "lost.txt"}, "cannot read the plugin's file .*lost.txt"),
    ],
)
def test_a_bad_entry_is_named(entry, expected, sweep_of):
    with pytest.raises(langdit.InputError, match=expected):
        loaded(sweep_of({"idea.py": ""}, [entry]))


@pytest.mark.parametrize(
    "entries", [["helper", "idea.py"], ["helper.py", "idea.py"], ["idea.py"], ["deeper", "idea"]], ids=",".join
)
def test_a_helper_is_in_the_identity_whether_listed_or_not(entries, sweep_of):
    sources = {"idea.py": "from helper import VALUE", "helper.py": "from deeper import VALUE"}
    digests = set()
    for value in (1, 2):
        sweep = sweep_of(sources | {"deeper.py": f"VALUE = {value}"}, entries)
        assert value == loaded(sweep).VALUE
        digests.add(digest(sweep))
    assert len(digests) == 2


def test_a_helper_on_the_path_is_read_afresh_and_runs_only_when_imported(sweep_of, tmp_path, monkeypatch):
    sources = {"idea.py": "from far import VALUE\nif __name__ == '__main__':\n    import script", "script.py": "1 / 0"}
    sweep_of({"elsewhere/far.py": "VALUE = 1"}, [])
    monkeypatch.syspath_prepend(tmp_path / "elsewhere")
    __import__("far")
    assert loaded(sweep_of(sources | {"elsewhere/far.py": "VALUE = 22"}, ["idea.py"])).VALUE == 22


def test_a_helper_that_cannot_be_found_beforehand_is_refused(sweep_of, tmp_path, monkeypatch):
    monkeypatch.setattr(sys, "path", list(sys.path))
    source = f"import sys\nsys.path.append({str(tmp_path / 'elsewhere')!r})\nfrom hidden import VALUE"
    sources = {"idea.py": source, "elsewhere/hidden.py": "VALUE = 1"}
    with pytest.raises(langdit.InputError, match=r"hidden\.py, which is no part of its identity"):
        loaded(sweep_of(sources, ["idea.py"]))
    assert loaded(sweep_of(sources, ["elsewhere/hidden.py", "idea.py"])).VALUE == 1


def test_one_listed_file_may_import_another(sweep_of):
    sources = {"base.py": METRIC, "idea.py": "from base import mine"}
    (run,) = planned(sweep_of(sources, ["idea.py", "base.py"], {"eval.metrics": "mine"})).values()
    assert run.metrics[0].plugin_id.startswith(fingerprint({"": HEADER + IMPORTS + METRIC}))


def test_the_listed_module_of_a_package_counts_only_between_rivals(sweep_of):
    sources = {"lab/a.py": METRIC, "lab/b.py": METRIC.replace("'mine'", "'other'")}
    assert digest(sweep_of(sources, ["lab.a"])) == fingerprint({k: HEADER + IMPORTS + v for k, v in sources.items()})
    sources["lab/b.py"] = f"{METRIC}# Another idea."
    assert digest(sweep_of(sources, ["lab.a"])) != digest(sweep_of(sources, ["lab.b"]))


@pytest.mark.slow
def test_a_study_and_its_model_do_without_the_users_files(sweep_of, tmp_path, workspace, monkeypatch):
    # The process that counts keeps its own temporary folder until this one exits, so it is started first.
    count_in_subprocess(counted_cost, RunSpec.model_validate({"model": {"depth": 1}}))
    temporary = tmp_path / "temporary"
    temporary.mkdir()
    monkeypatch.setattr(tempfile, "tempdir", str(temporary))
    sources = {"idea.py": "import helper" + LAYER.replace("VALUE", f"helper.GAIN * {reading('table.safetensors')}")}
    entries = [{"path": "idea.py", "files": ["table.safetensors"]}]
    sweep = sweep_of(sources | {"helper.py": "GAIN = 5"}, entries, {"model.ff": "mine"})
    run_here(sweep, "--name", "first", "--debug")
    assert not list(temporary.glob("langdit*"))
    folder = run_folder(workspace, "R1-seed1")
    table = (tmp_path / "table.safetensors").read_bytes()
    assert [path.read_bytes() for path in (workspace / "plugins" / "files").iterdir()] == [table]

    write_tables(tmp_path, 3)
    assert "a plugin has changed" in langdit_here("show", sweep)[2]
    move_to_another_machine(tmp_path, monkeypatch)
    assert "table.safetensors has changed" in " ".join(run_here("first", "--seeds", "1,2")[1].split())
    assert final_state(run_folder(workspace, "R1-seed2"))["model"]["network.blocks.0.ff.seen"] == 10

    alone = shutil.copytree(workspace / folder.checkpoint_path(12), tmp_path / "alone")
    (tmp_path / "table.safetensors").unlink()
    move_to_another_machine(tmp_path, monkeypatch)
    assert langdit.load(alone, plugins=[tmp_path / "idea.py"]).sample(6).tolist() == stored_token_ids(folder)
    (tmp_path / "helper.py").write_text("GAIN = 6")
    move_to_another_machine(tmp_path, monkeypatch)
    with pytest.raises(langdit.InputError, match="same helper modules"):
        langdit.load(alone, plugins=[tmp_path / "idea.py"])
    (tmp_path / "idea.py").unlink()
    assert langdit.load(alone, trust_stored_plugins=True).sample(6).tolist() == stored_token_ids(folder)

    studies = [study["name"] for study in json.loads(langdit_here("list", "--json")[1])["studies"]]
    for name in studies:
        assert list((workspace / "plugins" / "files").iterdir())
        assert langdit_here("rm", name, "--yes")[0] == 0
    assert [path for top in ("plugins", "trials") for path in (workspace / top).rglob("*") if path.is_file()] == []


def test_a_copy_that_was_changed_in_the_cache_is_made_again(sweep_of):
    sweep = sweep_of({"idea.py": f"VALUE = {reading('table.txt')}"}, [{"path": "idea.py", "files": "table.txt"}])
    Path(loaded(sweep).__file__).with_name("table.txt").write_text("9")
    deactivate_all()
    assert loaded(sweep).VALUE == 2


@pytest.mark.clusters
def test_workers_on_ray_get_declared_files_and_no_others(sweep_of, tmp_path, workspace):
    absolute = reading("table.safetensors", repr(str(tmp_path / "table.safetensors")))
    sources = {"idea.py": LAYER.replace("VALUE", reading("table.pt")), "metric.py": METRIC.replace("VALUE", absolute)}
    entries = [{"path": "idea.py", "files": "table.pt"}, "metric.py"]
    sweep = sweep_of(sources, entries, {"model.ff": "mine", "eval.metrics": "mine"})
    with tempfile.TemporaryDirectory() as temporary:
        ended = langdit_process("sweep", "run", sweep, expect=1, env=os.environ | {"TMPDIR": temporary})
        assert not list(Path(temporary).rglob("langdit-plugin-*"))
    assert final_state(run_folder(workspace, "R1"))["model"]["network.blocks.0.ff.seen"] == 2
    assert "files: [table.safetensors]" in " ".join(ended.stderr.split())


def test_a_model_that_a_plugin_loads_must_be_declared(sweep_of, tmp_path):
    shutil.copytree(FIXTURES / "langflow-tiny", tmp_path / "teacher")
    source = "import langdit\nVALUE = langdit.load(Path(__file__).parent / 'teacher').spec.model.depth"
    for written in (source, source.replace("Path(__file__).parent", f"Path({str(tmp_path)!r})")):
        with pytest.raises(langdit.InputError, match=r"files: \[teacher\]"):
            loaded(sweep_of({"idea.py": written}, ["idea.py"]))
    assert loaded(sweep_of({"idea.py": source}, [{"path": "idea.py", "files": "teacher"}])).VALUE == 2


def test_a_declared_folder_includes_its_linked_folders(sweep_of, tmp_path):
    write_tables(tmp_path / "elsewhere", 5)
    (tmp_path / "data").mkdir()
    (tmp_path / "data" / "more").symlink_to(tmp_path / "elsewhere")
    source = "VALUE = (Path(__file__).parent / 'data/more/table.txt').read_text()"
    assert loaded(sweep_of({"idea.py": source}, [{"path": "idea.py", "files": "data"}])).VALUE == "5"


def test_a_scratch_disk_is_no_librarys_cache(sweep_of, tmp_path, monkeypatch):
    write_tables(tmp_path / "scratch", 5)
    monkeypatch.setenv("TORCH_HOME", str(tmp_path / "scratch"))
    with pytest.raises(langdit.InputError, match="no part of its identity"):
        loaded(sweep_of({"idea.py": f"open({str(tmp_path / 'scratch' / 'table.txt')!r})"}, ["idea.py"]))


def test_a_plugin_may_read_a_log_that_it_appends_to(sweep_of, tmp_path):
    source = f"with open({str(tmp_path / 'table.txt')!r}, 'a+') as log:\n    VALUE = log.tell()"
    assert loaded(sweep_of({"idea.py": source}, ["idea.py"])).VALUE == 1


def test_what_only_a_script_imports_is_no_helper(sweep_of):
    sources = {"idea.py": "if __name__ == '__main__':\n    import plots", "plots.py": "A = 1"}
    assert digest(sweep_of(sources, ["idea.py"])) == digest(sweep_of(sources | {"plots.py": "A = 2"}, ["idea.py"]))


@pytest.mark.parametrize(
    ("source", "are_rivals"),
    [
        (METRIC.replace("'mine'", "name='mine'"), True),
        ("NAME = 'mine'\n" + METRIC.replace("'mine'", "NAME"), True),
        ("def size(h):\n    return h.norm(2, dim=-1)", False),
    ],
)
def test_the_listed_module_counts_only_where_two_register_one_name(source, are_rivals, sweep_of):
    sources = {"lab/__init__.py": "", "lab/a.py": source, "lab/b.py": source}
    assert (digest(sweep_of(sources, ["lab.a"])) != digest(sweep_of(sources, ["lab.b"]))) == are_rivals


def test_a_noise_level_that_nothing_would_call_is_refused(sweep_of):
    source = (
        "@plugins.formulation('mine')\nclass Mine(plugins.Masked):\n    def noise_level(self, t):\n        return t"
    )
    with pytest.raises(langdit.InputError, match="noise_level would have no effect"):
        plan_sweeps([str(sweep_of({"idea.py": source}, ["idea.py"], {"formulation.name": "mine"}))])
