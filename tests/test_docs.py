"""The manual names only commands, flags, settings and files that exist."""

import re

import pytest
import typer

from langdit.cli import app
from langdit.config.dotted import show
from langdit.config.schema import documented_settings
from tests.support import ROOT

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
SETTINGS = documented_settings()
GROUPS = "|".join({key.partition(".")[0] for key in SETTINGS})
FILE_ENDINGS = ("html", "safetensors", "bin", "py", "yaml", "json")
each_page = pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)


def code_in(page):
    text = page.read_text()
    blocks = re.findall(r"```\w*\n(.*?)```", text, re.DOTALL)
    spans = re.findall(r"`([^`]+)`", re.sub(r"```.*?```", "", text, flags=re.DOTALL))
    return [line for block in blocks for line in block.replace("\\\n", " ").splitlines()] + spans


def unknown_in(line):
    """The words of a langdit command line that name no command or flag."""
    found = re.search(r"(?:^|[\s/'])(?<!from )(?<!import )langdit ([^#|']*)", line)
    if found is None:
        return []
    words, node = found[1].split(), typer.main.get_command(app)
    while words and hasattr(node, "commands") and not words[0].startswith("-"):
        if words[0] not in node.commands:
            return [words[0]]
        node = node.commands[words.pop(0)]
    flags = {flag for parameter in node.params for flag in parameter.opts} | {"--help"}
    return [flag for flag in re.findall(r"--[\w-]+", " ".join(words)) if flag not in flags]


def test_the_check_catches_slips():
    assert unknown_in("langdit sweep run ladder --scale smoke --sedes 1") == ["--sedes"]
    assert unknown_in(".venv/bin/langdit sweep start") == ["start"]


@each_page
def test_commands_and_settings_exist(page):
    known = [*SETTINGS, "train.continue_from.variant", "train.continue_from.step"]
    targets = re.findall(r"^([\w-]+):", (ROOT / "Makefile").read_text(), re.MULTILINE)
    for line in code_in(page):
        assert unknown_in(line) == [], line
        for name in re.findall(rf"(?<![\w./])(?:{GROUPS})\.[a-z_0-9.]*[a-z0-9]\b(?!\()", line):
            assert name in known or name.endswith(FILE_ENDINGS) or re.search(r"options\.|conditioning", name), line
        assert set(re.findall(r"^make ([\w-]+)", line)) <= set(targets), line


@each_page
def test_links_and_paths_exist(page):
    for target in re.findall(r"\]\((?!https?:)([^)#]+)", page.read_text()):
        assert (page.parent / target).exists(), target
    for line in code_in(page):
        for path in re.findall(r"(?<![\w/.])(?:sweeps|cluster|analysis|tests)/[\w/-]+\.\w+", line):
            assert (ROOT / path).exists(), path


def test_every_setting_is_listed_with_its_default():
    rows = dict(re.findall(r"^\| `([\w.]+)` \| (.*?) \|", (ROOT / "docs" / "sweeps.md").read_text(), re.MULTILINE))
    for key, field in SETTINGS.items():
        assert key in rows
        if not field.default_factory and field.default not in (None, ()) and key != "model.vocab_rows":
            assert rows[key] == show(field.default), key
