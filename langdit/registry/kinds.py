"""The kinds of part. Settings, validation, identities and the plugin interface all follow from this table."""

from typing import NamedTuple


class Kind(NamedTuple):
    name: str
    chosen_by: str
    """The setting that names the part."""
    options_at: str
    """The group of settings that holds its options."""
    default: str | None
    """None for a part of an evaluation's identity. Any number of those are chosen, with options under their names."""
    description: str

    @property
    def shapes_the_run(self) -> bool:
        """Whether it belongs to a run's identity."""
        return self.default is not None

    @property
    def label(self) -> str:
        return self.name.replace("_", "-")


KINDS = {
    kind.name: kind
    for kind in (
        Kind("formulation", "formulation.name", "formulation", "langflow", "The state, objective and sampler."),
        Kind("block", "model.block", "model.block_options", "modulated", "modulated or a plugin's."),
        Kind("attention", "model.attention", "model.attention_options", "rotary", "rotary or a plugin's."),
        Kind("norm", "model.norm", "model.norm_options", "layer", "layer, rms (R2) or a plugin's."),
        Kind("feed_forward", "model.ff", "model.ff_options", "gelu", "gelu or a plugin's."),
        Kind(
            "calibration",
            "shortcut.calibration",
            "shortcut.options",
            "none",
            "The shortcut's multiplier: none, noise (R6), fixed, learned or a plugin's.",
        ),
        Kind(
            "gate",
            "self_cond.gate",
            "self_cond.options",
            "none",
            "The feedback's weight: none, confidence (R7), shuffled, fixed, learned or a plugin's.",
        ),
        Kind("optimizer", "train.optimizer", "train.optimizer_options", "adamw", "adamw, muon or a plugin's."),
        Kind(
            "sampler",
            "eval.sampler",
            "eval.sampler_options",
            None,
            "One or a list, in place of the formulation's own sampler: euler, heun, ddpm or a plugin's.",
        ),
        Kind(
            "metric",
            "eval.metrics",
            "eval.metric_options",
            None,
            "mmd, mauve or plugins' metrics, beside those that every evaluation has.",
        ),
    )
}
