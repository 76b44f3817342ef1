"""Two people, each with a folder and a workspace, and the ways in which their packs are looked at and spoilt."""

import hashlib
import json
import re
import shutil
import zipfile

from tests.support import ROOT, langdit_here

LADDER = {"R1": {}, "R2": {"model.norm": "rms", "formulation.codebook_scale": 2}}
PLUGIN = """
import os
from pathlib import Path

import torch

from langdit import plugins

Path(os.environ["SIGN_OF_LIFE"]).touch()
GAIN = float((Path(__file__).parent / "tables" / "gain.txt").read_text())


@plugins.norm("scaled")
class Scaled(torch.nn.Module):
    def __init__(self, spec):
        super().__init__()

    def forward(self, h):
        return GAIN * torch.tanh(h)
"""


def ok(*words):
    code, output, errors = langdit_here(*words)
    assert code == 0, errors
    return output + errors


def refused(*words):
    code, _, errors = langdit_here(*words)
    assert code == 2, errors
    return errors


def members(pack):
    with zipfile.ZipFile(pack) as archive:
        return {name: archive.read(name) for name in archive.namelist()}


def everything_in(pack):
    """The names and contents of a pack as one text, with the escapes of JSON and YAML undone."""
    content = b"\n".join(name.encode() + b"\n" + each for name, each in members(pack).items())
    return re.sub(r"\\+(u00|x)([0-9a-fA-F]{2})", lambda found: chr(int(found[2], 16)), content.decode(errors="replace"))


def assert_has_no_path(pack, *folders):
    text = everything_in(pack)
    for folder in (*folders, ROOT):
        assert str(folder) not in text
    for folder in folders:
        assert folder.name not in text


def rewrite(pack, changes, with_manifest=False):
    """Writes a pack again with some members changed, and with those of None removed."""
    contents = {name: content for name, content in (members(pack) | changes).items() if content is not None}
    if with_manifest:
        listed = {name: content for name, content in contents.items() if name != "pack.json"}
        described = {
            name: {"size": len(each), "sha256": hashlib.sha256(each).hexdigest()} for name, each in listed.items()
        }
        contents["pack.json"] = json.dumps(json.loads(contents["pack.json"]) | {"members": described}).encode()
    with zipfile.ZipFile(pack, "w", zipfile.ZIP_DEFLATED) as archive:
        for name, content in contents.items():
            archive.writestr(name, content)


def files_of(folder):
    files = (file for file in folder.rglob("*") if file.is_file() and file.suffix != ".lock")
    return {str(file.relative_to(folder)): file.read_bytes() for file in files}


def contrasts(reference, folder, *options):
    """The bytes of the contrasts.csv of a report."""
    shutil.rmtree(folder, ignore_errors=True)
    ok("report", reference, "--out", folder, *options)
    return (folder / "contrasts.csv").read_text()
