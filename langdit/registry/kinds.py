"""The kinds of part. Settings, validation, identities and the plugin interface all follow from this table."""

from typing import NamedTuple

from langdit.registry.probes import DEFAULT_PROBE


class Kind(NamedTuple):
    """A kind of part, such as the norm, with the settings that choose and configure it."""

    name: str
    chosen_by: str
    """The setting that names the part."""
    options_at: str
    """The group of settings that holds its options."""
    default: str | None
    """None for a kind of which any number are chosen, each with options under its name."""
    description: str
    """The description of the setting `chosen_by`, for users."""
    default_list: tuple[str, ...] = ()
    """The parts that are chosen by default, for a kind of which any number are."""

    @property
    def in_run_identity(self) -> bool:
        """Whether the part belongs to a run's identity, and not to an evaluation's."""
        return not self.chosen_by.startswith("eval.")

    @property
    def is_list(self) -> bool:
        """Whether any number of parts are chosen, and not exactly one."""
        return self.default is None

    @property
    def label(self) -> str:
        """What messages call the kind."""
        return self.name.replace("_", "-")


KINDS = {
    kind.name: kind
    for kind in (
        Kind(
            "formulation",
            "formulation.name",
            "formulation",
            "langflow",
            "The model's state, objective and sampler: `langflow`, `plaid`, `flm`, `uniform`, `masked`, "
            "`autoregressive` or a plugin's.",
        ),
        Kind(
            "network",
            "model.network",
            "model.network_options",
            "stack",
            "How the blocks are arranged: `stack`, which runs each once and in order, or a plugin's.",
        ),
        Kind("block", "model.block", "model.block_options", "modulated", "The block: `modulated` or a plugin's."),
        Kind(
            "attention",
            "model.attention",
            "model.attention_options",
            "rotary",
            "The attention: `rotary` or a plugin's.",
        ),
        Kind("norm", "model.norm", "model.norm_options", "layer", "The norm: `layer`, `rms` (R2) or a plugin's."),
        Kind("feed_forward", "model.ff", "model.ff_options", "gelu", "The feed-forward layer: `gelu` or a plugin's."),
        Kind(
            "calibration",
            "shortcut.calibration",
            "shortcut.options",
            "none",
            "The shortcut's multiplier: `none`, `noise` (R6), `fixed`, `learned` or a plugin's.",
        ),
        Kind(
            "gate",
            "self_cond.gate",
            "self_cond.options",
            "none",
            "The feedback's weight: `none`, `confidence` (R7), `shuffled`, `fixed`, `learned` or a plugin's.",
        ),
        Kind(
            "times",
            "loss.times",
            "loss.times_options",
            "uniform",
            "How the training times are spread: `uniform` or a plugin's.",
        ),
        Kind(
            "loss_weight",
            "loss.weight",
            "loss.weight_options",
            "none",
            "A factor on each row's loss, by its time and noise level: `none` or a plugin's.",
        ),
        Kind(
            "loss_term",
            "loss.terms",
            "loss.term_options",
            None,
            "Plugins' further terms of the logits, which are added to each position's loss.",
        ),
        Kind(
            "optimizer",
            "train.optimizer",
            "train.optimizer_options",
            "adamw",
            "The optimiser: `adamw`, `muon` or a plugin's.",
        ),
        Kind(
            "decay",
            "train.decay",
            "train.decay_options",
            "none",
            "How the learning rate falls until `train.steps`: `none`, `linear`, `cosine` or a plugin's.",
        ),
        Kind(
            "sampler",
            "eval.sampler",
            "eval.sampler_options",
            None,
            "One sampler or a list, in place of the formulation's own: `euler`, `heun`, `ddpm` or a plugin's.",
        ),
        Kind(
            "metric",
            "eval.metrics",
            "eval.metric_options",
            None,
            "Metrics to add to those that every evaluation has: `mmd`, `mauve` or a plugin's.",
        ),
        Kind(
            "probe",
            "eval.probes",
            "eval.probe_options",
            None,
            "Curves to measure on each evaluated checkpoint: `loss_by_noise`, `attention`, `codebook_gradient`, "
            "`confidence` or a plugin's.",
            (DEFAULT_PROBE,),
        ),
    )
}
