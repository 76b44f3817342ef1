"""The groups of settings. A field's docstring is what users read in the settings' reference and in their editor."""

from typing import Annotated, Literal, Self

from pydantic import BeforeValidator, Field, model_validator

from langdit.config.settings.parts import with_parts
from langdit.registry.metrics import GEN_PPL
from langdit.values import (
    Amount,
    BelowOne,
    Count,
    Fraction,
    Maybe,
    OrPercentage,
    Positive,
    SettingError,
    Settings,
    Several,
    Whole,
    Word,
    as_list,
    derived,
)

BYTE_VOCABULARY = 257
TRUTH = "truth"
"""The `eval.scorer` that is the chain of `data.source: markov`."""
Protocol = Literal["paper", "langflow", "mdlm"]


@with_parts("model")
class ModelSettings(Settings):
    """The `model` settings: the network's size and layers."""

    width: Count = 768
    """The number of channels of the residual stream."""
    depth: Count = 12
    """The number of Transformer blocks. A plugin's `model.network` may run some several times, or leave some out."""
    heads: Count = 12
    """The number of attention heads. It must divide `model.width` into heads of even width."""
    ff_width: Count = derived(lambda given: 4 * given["width"])
    """The inner width of the feed-forward layer. By default 4 × `model.width`."""
    dropout: BelowOne = 0.1
    """The dropout rate after attention and after the feed-forward layer."""
    vocab_rows: Annotated[Count, Field(ge=2)] = BYTE_VOCABULARY
    """The number of rows of the codebook and of the output head. By default the tokenizer's size."""
    cond_width: Count = 128
    """The width of the noise level's embedding, which conditions the network."""
    cond_factor: Count = 1
    """A factor on `model.cond_width` (R4)."""
    qk_norm: bool = False
    """Apply RMSNorm to queries and keys (R3)."""

    @property
    def conditioning(self) -> int:
        """The width of the noise embedding, with `cond_factor` applied."""
        return self.cond_width * self.cond_factor

    @model_validator(mode="after")
    def _heads_fit(self) -> Self:
        # Rotary embedding pairs channels, so a head's width must be even.
        if self.width % (2 * self.heads):
            fitting = [heads for heads in range(1, 65) if self.width % (2 * heads) == 0]
            nearest = min(fitting, key=lambda heads: abs(heads - self.heads), default=None)
            fix = f"Try model.heads: {nearest}." if nearest else "Try an even model.width."
            raise SettingError(
                f"model.heads ({self.heads}) must divide model.width ({self.width}) into heads of even width. {fix}",
                "model.heads",
                "model.width",
            )
        return self


@with_parts("shortcut")
class ShortcutSettings(Settings):
    """The `shortcut` settings."""

    detach: bool = False
    """Stop the shortcut's direct gradient into the codebook (R5)."""
    value: Maybe[Annotated[float, Field(ge=0)]] = None
    """The shortcut's multiplier, when `shortcut.calibration` is `fixed`."""
    warmup: Whole = 5000
    """The number of steps over which the shortcut is ramped in."""
    float32: bool = False
    """Keep LangFlow's shortcut and posterior mean in float32 under bf16. Plaid's always are."""


@with_parts("self_cond")
class SelfCondSettings(Settings):
    """The `self_cond` settings."""

    fraction: Fraction = 0.25
    """The share of training rows that are self-conditioned."""
    value: Maybe[Fraction] = None
    """The feedback's weight, when `self_cond.gate` is `fixed`."""


@with_parts("loss")
class LossSettings(Settings):
    """The `loss` settings."""


class ContinueFrom(Settings):
    """The checkpoint of another variant from which a run starts."""

    variant: str
    """The variant whose weights, optimiser state, moving average and step are taken over."""
    step: Count
    """The step of that variant's checkpoint."""


class InitFrom(Settings):
    """The stored weights from which a run starts."""

    path: Maybe[Annotated[str, Field(min_length=1)]] = None
    """A run's folder, a checkpoint, a released LangFlow folder or a safetensors file. Its contents are part of the
    run's identity, and its path is not."""
    only: Several[str] = ()
    """Patterns of the weights to load, such as `embedding` or `network.blocks.*`. By default all that are stored."""

    @model_validator(mode="after")
    def _has_a_path(self) -> Self:
        if self.only and self.path is None:
            message = "train.init_from.only chooses among stored weights. Give train.init_from.path too."
            raise SettingError(message, "train.init_from.only")
        return self


@with_parts("train")
class TrainSettings(Settings):
    """The `train` settings: length, optimiser and schedule."""

    steps: Count = 250_000
    """The planned number of steps, which schedules and shares such as `50%` refer to."""
    stop_at: Maybe[Count] = None
    """Stop early, at this step. Raising it later continues the same run."""
    batch: Count = 512
    """The number of rows in a step, over all workers."""
    lr: Positive = 3e-4
    """AdamW's peak learning rate for the network."""
    schedule_lr: Maybe[Positive] = None
    """The peak learning rate for the noise schedule, and for Plaid's codebook.
    By default `train.lr` for LangFlow, and 0.01 for Plaid."""
    betas: Annotated[tuple[BelowOne, BelowOne], BeforeValidator(as_list)] = (0.9, 0.999)
    """AdamW's betas."""
    weight_decay: Annotated[float, Field(ge=0)] = 0.0
    """The decoupled weight decay on the network's matrices."""
    clip: Maybe[Positive] = 1.0
    """The norm to which gradients are clipped, or `none`."""
    warmup: Whole = 2500
    """The number of steps of linear warm-up."""
    warmup_from: Whole = 0
    """The step at which warm-up starts, for a run that continues from another."""
    decay_from: Maybe[Whole] = None
    """The step at which decay starts. By default the end of warm-up."""
    decay_floor: OrPercentage[BelowOne] = 0.0
    """The share of the peak learning rate at which the decay ends, such as `0.1` or `10%`."""
    ema: BelowOne = 0.9999
    """The largest decay of the weights' moving average."""
    precision: Word[Literal["fp32", "bf16"]] = "fp32"
    """The precision: `fp32`, or `bf16` for bfloat16 matrix products with float32 weights."""
    continue_from: Maybe[ContinueFrom] = None
    """Start from another variant's checkpoint, as in `{variant: base, step: 45%}`."""
    init_from: InitFrom = InitFrom()
    """Start from stored weights, at step 0 and with a new optimiser: a path, or `{path: …, only: [embedding]}`."""
    freeze: Several[str] = ()
    """Patterns of the weights that are not trained, such as `embedding` or `network.blocks.*`."""

    @property
    def last_step(self) -> int:
        """The step at which the run stops."""
        return self.stop_at or self.steps

    @property
    def first_step(self) -> int:
        """The number of steps already taken when the run starts."""
        return self.continue_from.step if self.continue_from else 0

    @property
    def decay_start(self) -> int:
        """The step at which the learning rate starts to decay."""
        return self.warmup_from + self.warmup if self.decay_from is None else self.decay_from


@with_parts("eval")
class EvalSettings(Settings):
    """The `eval` settings: which checkpoints are evaluated, and how."""

    steps: Several[Count] = ()
    """The steps whose checkpoints are evaluated. By default `train.steps`."""
    every: Maybe[Count] = None
    """Also evaluate at every multiple of this many steps."""
    samples: Annotated[Count, Field(ge=2)] = 1024
    """The number of samples that an evaluation generates."""
    early_samples: Maybe[Annotated[Count, Field(ge=2)]] = None
    """The most samples at steps that only draw curves, and that no table reads. By default `eval.samples`."""
    prompt_tokens: Whole = 0
    """Continue this many first tokens of held-out rows, and measure only what is generated."""
    nfe: Annotated[Several[Count], Field(min_length=1)] = (128,)
    """The number of denoising steps, or a list whose first is the headline. An autoregressive model ignores it."""
    temperature: Annotated[Several[Positive], Field(min_length=1)] = (1.0,)
    """The sampling temperature, which divides the logits, or a list whose first is the headline."""
    seed: Whole = 0
    """The seed of sampling, and of the noise in the likelihood bounds."""
    scorer: str = "distilbert/distilgpt2"
    """The causal language model that scores samples: a hub id or a folder. For `data.source: markov`, `truth` is the
    chain itself."""
    protocol: Word[Protocol] = "paper"
    """Whose rule decides which tokens of a sample are scored: `paper`, `langflow` or `mdlm`."""
    self_cond: Word[Literal["plain", "weighted"]] = "plain"
    """Whether sampling feeds back the posterior mean as it is (`plain`), or `weighted` by the run's gate."""
    nelbo_rows: Count = 1024
    """The number of held-out rows for the NELBO."""
    ode_rows: Whole = 0
    """The number of held-out rows for LangFlow's ODE bound, or 0 for none. Other formulations ignore it."""
    ode_steps: Count = 128
    """The number of Heun steps of the ODE bound."""


class ResourceSettings(Settings):
    """The `resources` settings: where and how a run is executed."""

    device: Word[Literal["cpu", "cuda"]] = "cpu"
    """The device to train on: `cpu` or `cuda`."""
    workers: Count = 1
    """The number of data-parallel workers of each run."""
    threads: Count = 1
    """The number of CPU cores of each worker."""
    gpu_share: Annotated[float, Field(ge=0.01, le=1)] = 1.0
    """The share of a GPU that a one-worker run takes."""
    parallel: Maybe[Count] = None
    """The number of runs at once. By default as many as fit on the cores that the process is allowed."""
    launcher: Word[Literal["auto", "train", "direct"]] = "auto"
    """How a run starts: `train` (Ray Train), `direct` (in the Tune actor), or `auto`: direct for one CPU worker."""
    micro_batch: Maybe[Count] = None
    """The number of rows in one forward pass. By default it is chosen to fit in memory, once for the sweep."""
    compile: bool = False
    """Apply `torch.compile` to each block."""
    checkpoint_every: Count = 1000
    """The number of steps between checkpoints."""
    log_every: Maybe[Count] = None
    """The number of steps between logged values. By default 1% of `train.steps`, and at most 100."""
    keep: Several[Count] = ()
    """The steps whose checkpoints are written and never pruned."""
    retries: Whole = 2
    """How often a run is restarted in a row, without a new checkpoint, before it counts as failed."""
    stall_after: Maybe[Positive] = None
    """The seconds without a step after which a run is restarted.
    By default 20 times its slowest recent step, and at least 120, or 600 if it is compiled."""
    stop_grace: Maybe[Annotated[float, Field(ge=0)]] = None
    """The seconds that a stopped run gets to write a checkpoint.
    By default they follow from its slowest step and from how long its last write took."""
    tokens_per_s: Maybe[Positive] = None
    """A worker's measured training speed in tokens a second, for the hours that `langdit sweep plan` estimates."""

    @property
    def uses_ray_train(self) -> bool:
        """Whether the run is started through Ray Train."""
        return self.launcher == "train" or self.workers > 1 or self.device == "cuda"

    @model_validator(mode="after")
    def _launchable(self) -> Self:
        if self.launcher == "direct" and self.uses_ray_train:
            message = "resources.launcher: direct is for one CPU worker. Use auto or train."
            raise SettingError(message, "resources.launcher", "resources.workers", "resources.device")
        if self.gpu_share < 1 and self.workers > 1:
            message = "the workers of one run cannot share a GPU. Set resources.gpu_share or resources.workers to 1."
            raise SettingError(message, "resources.gpu_share", "resources.workers")
        return self


class ReportSettings(Settings):
    """The `report` settings: what tables and findings compare."""

    step: Maybe[Count] = None
    """The step that tables compare. By default the last evaluated."""
    metric: Word[str] = GEN_PPL.name
    """The headline metric, which findings are about: a built-in metric, or one of `eval.metrics`."""
    entropy: Maybe[Positive] = None
    """The entropy at which GenPPL is matched, in nats a token. By default real text's."""
    interval: Word[Literal["pooled", "paired"]] = "pooled"
    """The confidence interval that tables and findings use: `pooled` or `paired`."""
    margin: Amount = "2%"
    """The largest negligible effect. For a metric that is not a ratio it is in the metric's unit, where 2% is 0.02."""
