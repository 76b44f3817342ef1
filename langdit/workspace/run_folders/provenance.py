"""Which code made a result. It is recorded and compared, and never part of an identity."""

import hashlib
import subprocess
from functools import cache

from langdit.files import PACKAGE
from langdit.version import __version__


def _revision() -> str:
    # An installed copy may sit inside someone else's repository, whose commit says nothing about us.
    if not (PACKAGE.parent / ".git").exists():
        return ""
    try:
        command = ["git", "-C", str(PACKAGE), "rev-parse", "HEAD"]
        return subprocess.run(command, capture_output=True, text=True, check=False).stdout.strip()
    except OSError:
        return ""


@cache
def code_provenance() -> dict[str, str]:
    """This package's version, its git commit if it is a checkout, and a digest of its source."""
    digest = hashlib.sha256()
    for file in sorted(PACKAGE.rglob("*.py")):
        digest.update(file.relative_to(PACKAGE).as_posix().encode() + b"\0" + file.read_bytes())
    return {"code_version": __version__, "code_revision": _revision(), "code_digest": digest.hexdigest()[:16]}
