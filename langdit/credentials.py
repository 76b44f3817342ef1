"""Keeps the credentials of URIs out of messages and files.

Errors, messages, standard error and logs all pass through `without_credentials`, so code may put a URI in any of them.
"""

import io
import os
import re
from collections.abc import Iterator
from urllib.parse import quote

# People paste passwords unescaped, so one ends at the last @ before the query or the next URI.
_USER_INFO = re.compile(
    r"""
    (?: (?<=\w\w://) | (?<=\w\w:/) )              # A URI that was taken for a path has one slash.
    [^\s/:\["']* : (?! \d{2,5} (?: [\s/"'] | [,.:)]+ \s ) | \s )  # The user, and then no port.
    (?: (?!://) [^@\n] )*
    (?: (?! :// | /[\w.-]*\?\w+= ) \S )* @
    | (?: (?<=http://) | (?<=https://) ) [^\s/?"']* @  # A token in place of the user.
    """,
    re.VERBOSE | re.IGNORECASE,
)
_SECRET_PARAMETER = re.compile(
    r"""
    ( [?&]
      (?: [\w-]* (?: token | password | passwd | secret | signature | credential | apikey )
        | (?: [\w-]*[_-] )? (?: key | sig | auth | pwd | pass )
        | odbc_connect
      ) =
    ) [^\s&"']+
    """,
    re.VERBOSE | re.IGNORECASE,
)
_READ_BY_LIBRARIES = re.compile(r"\w+_PROXY|HF_ENDPOINT|AWS_ENDPOINT_URL\w*", re.IGNORECASE)
_DELIMITERS = re.compile(r"[/?#\[\]]")
_SHORTEST_PIECE = 4
_HIDDEN = "***"


def _unescaped_logins() -> Iterator[str]:
    """The `user:password` of each proxy or endpoint that the library which reads it splits in the wrong place."""
    for name in filter(_READ_BY_LIBRARIES.fullmatch, list(os.environ)):
        login = re.match(r"(?:\w+://)?([^/:]*:(?!//|\d{2,5}/).+)@", os.environ.get(name, ""))
        if login and _DELIMITERS.search(login[1]):
            yield login[1]


def without_credentials(text: str) -> str:
    """The text without the user and password of any URI in it, and with `***` for a secret in a query."""
    for login in _unescaped_logins():
        text = text.replace(f"{login}@", "")
        # A library's error may quote a piece of such a password as a host, a port or a path.
        for piece in _DELIMITERS.split(login.partition(":")[2]):
            if len(piece) >= _SHORTEST_PIECE:
                text = re.sub(re.escape(piece), _HIDDEN, text, flags=re.IGNORECASE)
    return _SECRET_PARAMETER.sub(rf"\1{_HIDDEN}", _USER_INFO.sub("", text))


def log_without_credentials(log: bytes) -> bytes:
    """As `without_credentials`, for a log. Bytes that are not UTF-8 stay as they are."""
    return without_credentials(log.decode(errors="surrogateescape")).encode(errors="surrogateescape")


def has_credentials(text: str) -> bool:
    """Whether the text holds a URI with a password or a token."""
    return "://" in text and bool(_USER_INFO.search(text) or _SECRET_PARAMETER.search(text))


def with_escaped_credentials(uri: str) -> str:
    """The URI with its user and password percent-encoded, so that every library splits it alike."""
    # In a database's address, even a password such as `123/abc` is no port and path.
    if database := re.fullmatch(r"(?!http)([\w+]+://[^/:]*:)(\d+/[^?]*)(@.*)", uri.strip()):
        return database[1] + quote(database[2], safe="%") + database[3]
    if not _USER_INFO.search(uri):
        return uri
    unbroken = uri.strip().replace(" ", "%20")
    return _USER_INFO.sub(lambda found: quote(found[0].removesuffix("@"), safe="%:") + "@", unbroken, count=1)


class StreamWithoutCredentials(io.TextIOWrapper):
    """A standard error that also covers tracebacks, and what libraries print."""

    def write(self, text: str) -> int:
        super().write(without_credentials(text))
        return len(text)
