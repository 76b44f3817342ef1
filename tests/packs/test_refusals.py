"""A pack that is damaged, too new or unsafe is refused by every command, and changes nothing."""

import json
import shutil
import struct
import zipfile

import pytest

import langdit
from tests.packs.support import files_of, members, ok, refused, rewrite
from tests.support import forget_plugins, run_here, write_sweep


@pytest.fixture(scope="module")
def sound(tmp_path_factory, scorer):
    folder = tmp_path_factory.mktemp("sound")
    (folder / "idea.py").write_text("from langdit import plugins\nplugins.decay('none_at_all')(lambda done: 1.0)\n")
    run_here(write_sweep(folder, scorer, plugins=["idea.py"]), "--name", "study", "--workspace", folder / "runs")
    forget_plugins()
    ok("pack", "study", "--out", folder / "p.zip", "--checkpoints", "--workspace", folder / "runs")
    return (folder / "p.zip").read_bytes()


def member(pack, part):
    return next(name for name in members(pack) if part in name)


def with_record(pack, change):
    name = member(pack, "studies/")
    record = json.loads(members(pack)[name])
    change(record)
    rewrite(pack, {name: json.dumps(record).encode()}, with_manifest=True)


def flip_a_bit(pack, part):
    with zipfile.ZipFile(pack) as archive:
        info = archive.getinfo(member(pack, part))
    content = bytearray(pack.read_bytes())
    content[info.header_offset + 30 + len(info.filename) + info.compress_size // 2] ^= 1
    pack.write_bytes(content)


def understate(pack):
    """A member of 50 MB whose headers and manifest all give the size of the one that it replaces."""
    name = member(pack, "-samples-")
    size = len(members(pack)[name])
    rewrite(pack, {name: bytes(50_000_000)})
    pack.write_bytes(pack.read_bytes().replace(struct.pack("<I", 50_000_000), struct.pack("<I", size)))


def with_plugin_file(record, name):
    (plugin,) = record["request"]["sources"]["plugins"].values()
    plugin["files"][name] = "print()"


LEAVING = "would leave the workspace"
FAULTS = {
    "empty": (lambda pack: pack.write_bytes(b""), "damaged"),
    "cut short": (lambda pack: pack.write_bytes(pack.read_bytes()[:-200]), "cut short"),
    "a flipped bit": (lambda pack: flip_a_bit(pack, "results.jsonl"), "damaged"),
    "another archive": (lambda pack: rewrite(pack, {"pack.json": None}), "is no pack"),
    "a missing member": (lambda pack: rewrite(pack, {member(pack, "-scores-"): None}), "is missing"),
    "an added member": (lambda pack: rewrite(pack, {"trials/new.json": b"{}"}), "does not list"),
    "an edited figure": (
        lambda pack: rewrite(
            pack, {"results.jsonl": members(pack)["results.jsonl"].replace(b'"step":12', b'"step":13')}
        ),
        "results.jsonl fails its checksum",
    ),
    "a later version": (lambda pack: rewrite(pack, {"pack.json": b'{"format": 5, "new": 1}'}), "Upgrade langdit"),
    "no record": (
        lambda pack: rewrite(pack, {member(pack, "studies/"): b'{"format": 4}'}, True),
        "record of one study",
    ),
    "other code to read": (lambda pack: rewrite(pack, {member(pack, "idea.py"): b"pass"}, True), "code of its record"),
    "a path upwards": (lambda pack: rewrite(pack, {"trials/../../x": b""}, True), LEAVING),
    "an absolute path": (lambda pack: rewrite(pack, {"/x": b""}, True), LEAVING),
    "a Windows path": (lambda pack: rewrite(pack, {"..\\x": b""}, True), LEAVING),
    "a document's path": (lambda pack: rewrite(pack, {"results.jsonl": b'{"path": "../x"}'}, True), LEAVING),
    "a study's id": (lambda pack: with_record(pack, lambda record: record.update(id="../../x")), LEAVING),
    "a study's name": (lambda pack: with_record(pack, lambda record: record.update(name="../x")), LEAVING),
    "a run's id": (
        lambda pack: with_record(pack, lambda record: record["plans"][0]["planned"][0].update(run_id="/../../")),
        LEAVING,
    ),
    "a plugin's path": (lambda pack: with_record(pack, lambda record: with_plugin_file(record, "../x.py")), LEAVING),
    "more than it states": (lambda pack: rewrite(pack, {member(pack, "-samples-"): bytes(10**7)}), "stated size"),
    "more than its headers state": (understate, "damaged"),
    "a bomb that states it": (lambda pack: rewrite(pack, {"zeros": bytes(250_000_000)}, True), "expands that far"),
}


@pytest.mark.parametrize("fault", FAULTS)
def test_a_bad_pack_is_refused_and_changes_nothing(tmp_path, sound, workspace, monkeypatch, fault):
    monkeypatch.chdir(tmp_path)
    pack = tmp_path / "p.zip"
    pack.write_bytes(sound)
    spoil, message = FAULTS[fault]
    spoil(pack)
    for words in (["unpack"], ["show"], ["report"], ["export", "--out", "export"]):
        assert message in " ".join(refused(*words, pack).split())
    with pytest.raises(langdit.InputError, match=message):
        langdit.analysis.load(pack)
    assert list(tmp_path.iterdir()) == [pack]


def test_a_damaged_checkpoint_stops_only_unpacking_and_before_any_change(tmp_path, sound, workspace):
    pack = tmp_path / "p.zip"
    pack.write_bytes(sound)
    ok("unpack", pack)
    before = files_of(workspace)
    flip_a_bit(pack, "ema.safetensors")
    ok("show", pack)
    assert "damaged" in refused("unpack", pack, "--name", "other")
    assert files_of(workspace) == before


def test_a_pack_cannot_say_that_it_is_trusted_or_hide_a_plugin_from_its_record(tmp_path, sound, workspace):
    pack = tmp_path / "p.zip"
    pack.write_bytes(sound)
    rewrite(pack, {member(pack, "idea.py"): None})
    with_record(pack, lambda record: record["request"]["sources"].update(is_trusted=True, plugins={}))
    ok("unpack", pack)
    assert "trust" in refused("sweep", "plan", "study")


def test_a_pack_that_does_not_fit_the_disk_is_refused(tmp_path, sound, workspace, monkeypatch):
    (tmp_path / "p.zip").write_bytes(sound)
    usage = shutil.disk_usage(tmp_path)
    monkeypatch.setattr("shutil.disk_usage", lambda _: usage._replace(free=1000))
    assert "is free in" in " ".join(refused("unpack", tmp_path / "p.zip").split())
    assert not workspace.exists()
    assert "No such file" in refused("unpack", tmp_path / "none.zip")
