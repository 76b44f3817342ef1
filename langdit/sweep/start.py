"""How a run's weights start: which are loaded, which are fresh, and which are frozen."""

from typing import Any

from langdit.registry.plugin import DeclaredFile
from langdit.values import Settings, fingerprint


class WeightGroup(Settings):
    """Some of a model's weights."""

    names: tuple[str, ...] = ()
    """Their names, with a pattern for each layer that is here whole."""
    parameters: int = 0


class Start(Settings):
    """What `train.init_from` and `train.freeze` come to for one variant."""

    file: DeclaredFile | None = None
    """The safetensors file that it loads."""
    origin: str = ""
    """What that file is, in words."""
    keys: dict[str, str] = {}  # noqa: RUF012
    """For each weight that is loaded, its name in the file."""
    loaded: WeightGroup = WeightGroup()
    fresh: WeightGroup = WeightGroup()
    frozen: WeightGroup = WeightGroup()
    """These are also either loaded or fresh."""
    warnings: tuple[str, ...] = ()
    """Sentences that follow the variant's name."""

    @property
    def identity(self) -> dict[str, Any]:
        """Its part of a run's identity: the file's contents and the weights, whatever path and patterns chose them."""
        identity: dict[str, Any] = {"train.freeze": sorted(self.frozen.names)} if self.frozen.names else {}
        if self.file:
            identity["train.init_from.path"] = f"sha256:{self.file.sha256}"
            identity["train.init_from.only"] = fingerprint(self.keys)
        return identity
