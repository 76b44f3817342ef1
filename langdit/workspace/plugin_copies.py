"""The source of plugins, as it is kept with runs and checkpoints. Reading it back runs nothing."""

from collections.abc import Callable, Iterable
from pathlib import PurePosixPath

from langdit.spec.plugin_source import Plugin
from langdit.workspace.store import DamagedFileError, decode_json, encode_json


def plugin_files(plugins: Iterable[Plugin]) -> dict[str, bytes]:
    """By path: each plugin's source as ordinary files, and after them a description."""
    files: dict[str, bytes] = {}
    for plugin in plugins:
        files |= {f"plugins/{plugin.digest}/{name}": source.encode() for name, source in plugin.files.items()}
        files[f"plugins/{plugin.id}.json"] = encode_json(plugin.model_dump() | {"files": list(plugin.files)}, indent=1)
    return files


def stored_plugin(plugin_id: str, read: Callable[[str], bytes], where: str) -> Plugin:
    described, digest = decode_json(read(f"plugins/{plugin_id}.json"), where), plugin_id.partition("/")[0]
    inside = [name for name in described["files"] if not {"..", "/"} & set(PurePosixPath(name).parts)]
    plugin = Plugin.model_validate(
        described | {"files": {name: read(f"plugins/{digest}/{name}").decode() for name in inside}}
    )
    if plugin.id != plugin_id:
        raise DamagedFileError(
            f"the copy of the plugin {plugin.label} in {where} is not the one that was trained with."
        )
    return plugin
