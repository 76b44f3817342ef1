"""A probe's declaration. A probe measures a stored checkpoint on held-out rows, and gives named curves."""

from langdit.values import Settings, fingerprint

DEFAULT_PROBE = "loss_by_noise"
VALIDATION_SERIES = "cross_entropy"
"""The series of the default probe whose mean, at each evaluated step, is the validation curve."""
VALIDATION_KEY = "validation/cross_entropy"
"""What MLflow calls the validation curve."""


class Probe(Settings):
    """A probe as a run asks for it. It is stored with a study, so that its curves can be read without its plugin."""

    name: str
    axis: str
    """What x is: `gamma`, `position`, `layer`, or a plugin's own word."""
    options: str = "{}"
    """The options that the sweep gave it, as JSON."""
    seed: int = 0
    """`eval.seed`, which chooses the rows and their noise."""
    plugin_id: str | None = None
    held_out: str = ""
    """The key of the token files of `data.held_out`, if there is one."""

    @property
    def id(self) -> str:
        """The name under which it is stored: a fingerprint of what its curves depend on, apart from the checkpoint."""
        return "probe_" + fingerprint(self.model_dump(exclude={"axis"}, exclude_defaults=True))
