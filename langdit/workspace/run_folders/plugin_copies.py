"""Plugins, as they are kept with runs and checkpoints. Reading it back runs nothing."""

from collections.abc import Callable, Iterable
from pathlib import Path, PurePosixPath
from typing import Any

from langdit.registry.plugin import Plugin, unpack
from langdit.workspace.stores.documents import DamagedFileError, decode_json, encode_json


def _described(plugin: Plugin) -> dict[str, Any]:
    group = [_described(member) for member in plugin.group]
    return plugin.model_dump() | {"id": plugin.id, "files": list(plugin.files), "group": group}


def plugin_files(plugins: Iterable[Plugin]) -> dict[str, bytes]:
    """The files that store these plugins, by path: each one's source, and after that its description."""
    files: dict[str, bytes] = {}
    for plugin in plugins:
        for member in plugin.members:
            files |= {f"plugins/{member.digest}/{name}": source.encode() for name, source in member.files.items()}
        files[f"plugins/{plugin.id}.json"] = encode_json(_described(plugin), indent=1)
    return files


def declared_files(plugins: Iterable[Plugin]) -> dict[str, Path]:
    """This machine's copy of each file that these plugins declare, by the path at which it is stored."""
    files: dict[str, Path] = {}
    for member in (member for plugin in plugins for member in plugin.members if member.data):
        copy = unpack(member)
        files |= {file.stored_at: copy / name for name, file in member.data.items()}
    return files


def stored_plugin(plugin_id: str, read: Callable[[str], bytes], where: str) -> Plugin:
    """Reads a plugin back from its stored files, and refuses a copy that has been changed."""

    def restored(described: dict[str, Any], expected_id: str) -> Plugin:
        digest = expected_id.partition("/")[0]
        inside = [name for name in described["files"] if not {"..", "/"} & set(PurePosixPath(name).parts)]
        plugin = Plugin(
            **{key: described[key] for key in described.keys() - {"id", "files", "group"}},
            files={name: read(f"plugins/{digest}/{name}").decode() for name in inside},
            group=tuple(restored(member, member["id"]) for member in described["group"]),
        )
        if plugin.id != expected_id:
            raise DamagedFileError(
                f"the copy of the plugin {plugin.label} in {where} is not the one that was trained with."
            )
        return plugin

    return restored(decode_json(read(f"plugins/{plugin_id}.json"), where), plugin_id)
