"""What reading a run's results needs to know of its token files."""

from typing import Any

from langdit.values import fingerprint
from langdit.workspace.run_folders.folder import MANIFEST
from langdit.workspace.stores.base import Store

TOKEN_COLUMNS = ("held_out_checksum", "tokenizer_size", "padding_id")


def token_columns(held_out_checksum: str, tokenizer_size: int, padding_id: int | None) -> dict[str, Any]:
    """Gives `TOKEN_COLUMNS`, as an evaluation records them."""
    return dict(zip(TOKEN_COLUMNS, (held_out_checksum, tokenizer_size, padding_id), strict=True))


def describe_token_files(store: Store, data_key: str, data_checksum: str | None) -> dict[str, Any]:
    """Gives `TOKEN_COLUMNS`, or nothing if the files are gone, or are not those that had `data_checksum`."""
    manifest = store.read_json_if_valid(f"data/{data_key}/{MANIFEST}")
    roles = store.read_json_if_valid(f"data/{data_key}/tokenizer_roles.json")
    if manifest is None or roles is None:
        return {}
    digests = {split: manifest["files"][f"{split}.bin"] for split in ("train", "held_out")}
    if data_checksum not in (None, fingerprint(digests)):
        return {}
    return token_columns(digests["held_out"][:16], manifest["tokenizer_size"], roles.get("pad"))
