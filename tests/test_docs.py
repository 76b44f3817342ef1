"""The manual names only commands, flags, settings, files and headings that exist."""

import re

import pytest
import typer

from langdit.cli import app
from langdit.config.schema import documented_settings
from tests.support import ROOT

README = ROOT / "README.md"
MANUAL = sorted((ROOT / "docs").rglob("*.md"))
CURRENT_PAGES = [README, ROOT / "CONTRIBUTING.md", *MANUAL]
# The changelog may name commands, settings and files that are gone, so only its links are checked.
ALL_PAGES = [*CURRENT_PAGES, ROOT / "CHANGELOG.md"]

SETTINGS = documented_settings()
GROUPS = "|".join({key.partition(".")[0] for key in SETTINGS})
FILE_ENDINGS = (".html", ".safetensors", ".bin", ".py", ".yaml", ".json", ".md")
CODE_BLOCK = re.compile(r"```\w*\n(.*?)```", re.DOTALL)


def for_each(pages):
    return pytest.mark.parametrize("page", pages, ids=lambda page: str(page.relative_to(ROOT)))


def prose_of(page):
    return CODE_BLOCK.sub("", page.read_text(encoding="utf-8"))


def code_in(page):
    """Each line of the page's code blocks, and each span of inline code."""
    lines = []
    for block in CODE_BLOCK.findall(page.read_text(encoding="utf-8")):
        lines += block.replace("\\\n", " ").splitlines()
    return lines + re.findall(r"`([^`]+)`", prose_of(page))


def unknown_command_words(line):
    """The words of a langdit command line that name no command or flag."""
    found = re.search(r"(?:^|[\s/'])(?<!from )(?<!import )langdit ([^#|']*)", line)
    if found is None:
        return []
    words = found[1].split()
    command = typer.main.get_command(app)
    while words and hasattr(command, "commands") and not words[0].startswith("-"):
        if words[0] not in command.commands:
            return [words[0]]
        command = command.commands[words.pop(0)]
    flags = {flag for parameter in command.params for flag in parameter.opts} | {"--help"}
    return [flag for flag in re.findall(r"--[\w-]+", " ".join(words)) if flag not in flags]


def unknown_settings(line):
    """The dotted names in a line that look like a setting, but are none."""
    unknown = []
    for name in re.findall(rf"(?<![\w./-])(?:{GROUPS})\.[a-z_0-9.]*[a-z0-9]\b(?!\()", line):
        is_option_of_a_part = "options." in name
        if name not in SETTINGS and not name.endswith(FILE_ENDINGS) and not is_option_of_a_part:
            unknown.append(name)
    return unknown


def anchors_of(page):
    """The anchor of each heading, as GitHub makes it."""
    headings = re.findall(r"^#+ (.*)", prose_of(page), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def links_in(page):
    """The page's links within the project, as they are written."""
    return re.findall(r"\]\((?!https?:)([^)]+)\)", prose_of(page))


def target_of(page, link):
    path = link.partition("#")[0]
    return (page.parent / path).resolve() if path else page


def broken_links(page):
    broken = []
    for link in links_in(page):
        target = target_of(page, link)
        anchor = link.partition("#")[2]
        if not target.exists() or (anchor and anchor not in anchors_of(target)):
            broken.append(link)
    return broken


def test_a_wrong_command_flag_or_setting_is_noticed():
    assert unknown_command_words("$ langdit sweep run ladder --scale smoke --sedes 1") == ["--sedes"]
    assert unknown_command_words(".venv/bin/langdit sweep start") == ["start"]
    assert unknown_settings("--set model.depth=3 --set model.dept=3") == ["model.dept"]


def test_a_wrong_file_or_anchor_is_noticed(tmp_path):
    (tmp_path / "other.md").write_text("## The baseline, `R1`\n```sh\n# comment\n```\n")
    page = tmp_path / "page.md"
    page.write_text("# Top\n[a](#top) [b](other.md#the-baseline-r1) [c](#bottom) [d](other.md#comment) [e](gone.md)\n")
    assert broken_links(page) == ["#bottom", "other.md#comment", "gone.md"]


@for_each(CURRENT_PAGES)
def test_commands_and_settings_exist(page):
    make_targets = re.findall(r"^([\w-]+):", (ROOT / "Makefile").read_text(), re.MULTILINE)
    for line in code_in(page):
        assert unknown_command_words(line) == [], line
        assert unknown_settings(line) == [], line
        for target in re.findall(r"^make ([\w-]+)", line):
            assert target in make_targets


@for_each(CURRENT_PAGES)
def test_paths_exist(page):
    for line in code_in(page):
        for path in re.findall(r"(?<![\w/.])(?:sweeps|cluster|analysis|tests|docs)/[\w/-]+\.\w+", line):
            assert (ROOT / path).exists(), path


@for_each(ALL_PAGES)
def test_links_and_their_anchors_exist(page):
    assert broken_links(page) == []


def test_the_readme_links_to_every_page():
    linked = {target_of(README, link) for link in links_in(README)}
    assert [page for page in MANUAL if page.resolve() not in linked] == []


def test_the_architecture_names_code_that_exists():
    page = " ".join(prose_of(ROOT / "docs" / "architecture.md").split())
    for path in re.findall(r"`(\w+/[\w/]+\.(?:py|yaml))`", page):
        assert (ROOT / "langdit" / path).exists(), path
    located = re.findall(r"`(?:\w+\.)?(\w+)`\** in `([\w/]+\.py)`", page)
    assert located
    for name, path in located:
        assert re.search(rf"(def|class) {name}\b", (ROOT / "langdit" / path).read_text(encoding="utf-8")), name
