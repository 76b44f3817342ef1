"""A report never costs the user a file."""

import json

import pytest

from langdit.errors import InputError
from langdit.report.folder import write_files
from langdit.workspace.stores.base import LocalStore
from tests.support import langdit_here
from tests.synthetic import plant

FIRST = {"tables/a.md": b"a", "tables/gone.md": b"gone", "tables.tex": b"first"}
SECOND = {"tables/a.md": b"a again", "figures/new.png": b"new", "tables.tex": b"second"}


def contents(folder, pattern="[!.]*"):
    return {path.relative_to(folder).as_posix(): path.read_bytes() for path in folder.rglob(pattern) if path.is_file()}


def test_the_command_refuses_to_write_over_a_papers_own_tables(tmp_path, workspace):
    plant(workspace, "ladder", lambda *_: 3, scale="smoke", only="R1")
    paper = tmp_path / "paper"
    paper.mkdir()
    (paper / "tables.tex").write_text("mine")
    code, _, errors = langdit_here("report", "ladder", "--scale", "smoke", "--out", paper)
    assert code == 2
    assert str(paper / "tables.tex") in errors
    assert "choose another folder with --out" in errors
    assert contents(paper, "*") == {"tables.tex": b"mine"}


def test_a_report_replaces_the_last_one_and_leaves_other_files(tmp_path):
    write_files(tmp_path, FIRST)
    (tmp_path / "tables" / "mine.md").write_text("mine")
    (tmp_path / "tables" / "a.md").unlink()
    write_files(tmp_path, SECOND)
    assert contents(tmp_path) == SECOND | {"tables/mine.md": b"mine"}


@pytest.mark.parametrize(
    ("name", "cause"),
    [
        ("tables.tex", "changed after the last report"),
        ("tables/gone.md", "changed after the last report"),
        ("figures/new.png", "langdit has no record of writing"),
        ("figures", "langdit has no record of writing"),
    ],
)
def test_a_file_that_the_user_edited_or_added_stops_the_report_before_it_writes(name, cause, tmp_path):
    write_files(tmp_path, FIRST)
    (tmp_path / name).parent.mkdir(exist_ok=True)
    (tmp_path / name).write_text("mine")
    before = contents(tmp_path, "*")
    with pytest.raises(InputError, match=f"{name}, which {cause}. Move or delete it"):
        write_files(tmp_path, SECOND)
    assert contents(tmp_path, "*") == before
    (tmp_path / name).unlink()
    write_files(tmp_path, SECOND)
    assert contents(tmp_path) == SECOND


def test_a_link_is_the_users_even_if_it_leads_nowhere(tmp_path):
    write_files(tmp_path, FIRST)
    (tmp_path / "tables.tex").unlink()
    (tmp_path / "tables.tex").symlink_to("elsewhere.tex")
    with pytest.raises(InputError, match="langdit has no record of writing"):
        write_files(tmp_path, SECOND)
    assert (tmp_path / "tables.tex").is_symlink()


def test_a_file_that_a_report_once_removed_is_the_users_if_it_comes_back(tmp_path):
    write_files(tmp_path, FIRST)
    write_files(tmp_path, SECOND)
    (tmp_path / "tables" / "gone.md").write_bytes(b"gone")
    write_files(tmp_path, SECOND)
    assert (tmp_path / "tables" / "gone.md").exists()


def test_a_record_without_checksums_cannot_show_that_a_file_is_unedited(tmp_path):
    write_files(tmp_path, FIRST)
    (tmp_path / ".written.json").write_text(json.dumps({"format": 3, "files": list(FIRST)}))
    with pytest.raises(InputError, match="Move or delete"):
        write_files(tmp_path, SECOND)
    assert contents(tmp_path) == FIRST


def test_a_damaged_record_vouches_for_nothing(tmp_path):
    write_files(tmp_path, FIRST)
    (tmp_path / ".written.json").write_text("{")
    with pytest.raises(InputError, match="langdit has no record of writing"):
        write_files(tmp_path, SECOND)


@pytest.mark.parametrize("earlier", [{}, FIRST])
@pytest.mark.parametrize("writes", range(len(SECOND) + 2))
def test_a_killed_report_does_not_block_the_next(earlier, writes, tmp_path, monkeypatch):
    write = LocalStore.write
    done = []

    def write_until_killed(store, path, data):
        if len(done) == writes:
            raise KeyboardInterrupt
        done.append(path)
        write(store, path, data)

    if earlier:
        write_files(tmp_path, earlier)
    with monkeypatch.context() as patches, pytest.raises(KeyboardInterrupt):
        patches.setattr(LocalStore, "write", write_until_killed)
        write_files(tmp_path, SECOND)
    write_files(tmp_path, {"tables.tex": b"third"})
    assert contents(tmp_path) == {"tables.tex": b"third"}
