"""Every setting of a run.

Defaults are frozen: a fingerprint holds only what differs from them, so that a new setting moves no identity.
"""

from operator import attrgetter
from typing import Annotated, Literal, Self

from pydantic import (
    BeforeValidator,
    Field,
    PrivateAttr,
    SerializeAsAny,
    model_validator,
)

from langdit.config.part_settings import chosen_formulation, with_parts
from langdit.errors import suggest
from langdit.registry import table as registry
from langdit.registry.kinds import KINDS
from langdit.registry.metrics import GEN_PPL, MATCHED, METRICS, Metric
from langdit.registry.table import Part
from langdit.registry.traits import FormulationSettings, LangFlowSettings, Traits
from langdit.values import (
    Amount,
    BelowOne,
    Count,
    Encoding,
    Fraction,
    Maybe,
    Positive,
    SettingError,
    Settings,
    Several,
    Whole,
    Word,
    as_list,
    derived,
    doubtful_ratio,
)

BYTE_VOCABULARY = 257
MAX_EVALUATED_STEPS = 1000
Protocol = Literal["paper", "langflow", "mdlm"]


@with_parts("model")
class ModelSettings(Settings):
    width: Count = 768
    """Channels of the residual stream."""
    depth: Count = 12
    """Transformer blocks."""
    heads: Count = 12
    """Attention heads."""
    ff_width: Count = derived(lambda given: 4 * given["width"])
    """Inner width of the feed-forward layer. By default 4 × width."""
    dropout: BelowOne = 0.1
    """Dropout after attention and feed-forward."""
    vocab_rows: Annotated[Count, Field(ge=2)] = BYTE_VOCABULARY
    """Rows of codebook and head. By default the tokenizer's size."""
    cond_width: Count = 128
    """Width of the noise conditioning."""
    cond_factor: Count = 1
    """Multiplies cond_width (R4)."""
    qk_norm: bool = False
    """RMSNorm on queries and keys (R3)."""

    @property
    def conditioning(self) -> int:
        return self.cond_width * self.cond_factor

    @model_validator(mode="after")
    def _heads_fit(self) -> Self:
        # Rotary embedding pairs channels, so a head's width must be even.
        if self.width % (2 * self.heads):
            fitting = [heads for heads in range(1, 65) if self.width % (2 * heads) == 0]
            nearest = min(fitting, key=lambda heads: abs(heads - self.heads), default=None)
            raise SettingError(
                f"model.heads ({self.heads}) must divide model.width ({self.width}) into heads of even width. "
                + (f"Try model.heads: {nearest}." if nearest else "Try an even model.width."),
                "model.heads",
                "model.width",
            )
        return self


@with_parts("shortcut")
class ShortcutSettings(Settings):
    detach: bool = False
    """Stop the shortcut's direct gradient into the codebook (R5)."""
    value: Maybe[Annotated[float, Field(ge=0)]] = None
    """The multiplier, when it is fixed."""
    warmup: Whole = 5000
    """Steps over which the shortcut is ramped in."""
    float32: bool = False
    """Keep LangFlow's shortcut and posterior mean in float32 under bf16. Plaid's always are."""


@with_parts("self_cond")
class SelfCondSettings(Settings):
    fraction: Fraction = 0.25
    """Share of training rows that are self-conditioned."""
    value: Maybe[Fraction] = None
    """The weight, when it is fixed."""


class DataSettings(Settings):
    source: str = "sotu"
    """sotu, a hub data set, or a local file, folder or glob."""
    config: str | None = None
    """A hub data set's configuration."""
    split: str = "train"
    """The split of a hub data set, or of a saved dictionary of them."""
    revision: str | None = None
    """A hub data set's branch, tag or commit."""
    format: Word[Maybe[Literal["text", "jsonl", "csv", "parquet", "arrow", "uint16", "uint32"]]] = None
    """Of local files: text, jsonl, csv, parquet, arrow, or uint16 or uint32 for token ids. By default by suffix."""
    encoding: Maybe[Encoding] = None
    """Of local text, such as cp1252 or utf-16-le. By default UTF-8, or what a byte-order mark says."""
    text_column: str = "text"
    """The column or field that holds the text."""
    document: Word[Literal["line", "paragraph", "file"]] = "line"
    """What counts as one document in a plain text file: line, paragraph or file."""
    separator: Annotated[str, Field(min_length=1)] | None = None
    """Text that stands between documents, such as <|endoftext|>. It takes the place of data.document."""
    max_documents: Maybe[Count] = None
    """Read only the first so many documents."""
    held_out_every: Annotated[Count, Field(ge=2)] = 20
    """Hold out every n-th document."""
    held_out_last: Maybe[Count] = None
    """Hold out the last n documents instead."""
    tokenizer: str = "bytes"
    """bytes, a hub id or a folder."""
    length: Annotated[Count, Field(ge=4)] = 1024
    """Tokens in a row."""
    framing: bool = True
    """Start each row with BOS and end it with EOS."""


class ContinueFrom(Settings):
    variant: str
    """The variant whose weights, optimiser, EMA and step are taken over."""
    step: Count
    """The step of its checkpoint."""


@with_parts("train")
class TrainSettings(Settings):
    steps: Count = 250_000
    """The planned length, which schedules and shares refer to."""
    stop_at: Maybe[Count] = None
    """Stop early. Raising it continues the same run."""
    batch: Count = 512
    """Rows a step, over all workers."""
    lr: Positive = 3e-4
    """AdamW's peak rate for the network."""
    schedule_lr: Maybe[Positive] = None
    """The peak rate for the noise schedule, and Plaid's codebook. By default lr for LangFlow and 0.01 for Plaid."""
    betas: Annotated[tuple[BelowOne, BelowOne], BeforeValidator(as_list)] = (0.9, 0.999)
    """AdamW's betas."""
    weight_decay: Annotated[float, Field(ge=0)] = 0.0
    """Decoupled decay on the network's matrices."""
    clip: Maybe[Positive] = 1.0
    """The largest gradient norm, or none."""
    warmup: Whole = 2500
    """Steps of linear warm-up."""
    warmup_from: Whole = 0
    """The step at which warm-up starts; for a continued run."""
    decay: Word[Literal["none", "linear", "cosine"]] = "none"
    """How the rate falls to zero at the end of the plan: none, linear or cosine."""
    decay_from: Maybe[Whole] = None
    """The step at which decay starts. By default the end of warm-up."""
    ema: BelowOne = 0.9999
    """The largest decay of the weights' moving average."""
    precision: Word[Literal["fp32", "bf16"]] = "fp32"
    """fp32, or bf16 products with float32 weights."""
    continue_from: Maybe[ContinueFrom] = None
    """Start from another variant's checkpoint."""

    @property
    def last_step(self) -> int:
        return self.stop_at or self.steps

    @property
    def first_step(self) -> int:
        """The steps already taken when this run starts."""
        return self.continue_from.step if self.continue_from else 0

    @property
    def decay_start(self) -> int:
        return self.warmup_from + self.warmup if self.decay_from is None else self.decay_from


@with_parts("eval")
class EvalSettings(Settings):
    steps: Several[Count] = ()
    """The checkpoints to evaluate. By default the last."""
    every: Maybe[Count] = None
    """Also evaluate at every multiple of this."""
    samples: Annotated[Count, Field(ge=2)] = 1024
    """Samples an evaluation."""
    early_samples: Maybe[Annotated[Count, Field(ge=2)]] = None
    """The most samples at steps that only draw curves. By default the same."""
    prompt_tokens: Whole = 0
    """Continue this many first tokens of held-out rows, and measure only what is generated."""
    nfe: Annotated[Several[Count], Field(min_length=1)] = (128,)
    """Denoising steps; one or a list. The first is the headline. An autoregressive model ignores it."""
    temperature: Annotated[Several[Positive], Field(min_length=1)] = (1.0,)
    """Divides the logits; one or a list. The first is the headline."""
    seed: Whole = 0
    """The seed of generation and of the bounds' noise."""
    scorer: str = "distilbert/distilgpt2"
    """The causal language model that scores samples: a hub id or a folder."""
    protocol: Word[Protocol] = "paper"
    """Which tokens are scored: paper, langflow or mdlm."""
    self_cond: Word[Literal["plain", "weighted"]] = "plain"
    """Whether sampling feeds back the plain posterior mean, or weighted by the run's gate."""
    nelbo_rows: Count = 1024
    """Held-out rows for the NELBO."""
    nelbo_estimator: Annotated[Count, Field(le=2)] = 2
    """2, or 1 to evaluate as workspace formats 1 and 2 did: with a noisier estimator, and no BOS for the scorer."""
    ode_rows: Whole = 0
    """Held-out rows for LangFlow's ODE bound; 0 leaves it out. Other formulations in the sweep ignore it."""
    ode_steps: Count = 128
    """Heun steps of the ODE bound."""


class ResourceSettings(Settings):
    device: Word[Literal["cpu", "cuda"]] = "cpu"
    """cpu or cuda."""
    workers: Count = 1
    """Data-parallel workers a run."""
    threads: Count = 1
    """CPU cores a worker."""
    gpu_share: Annotated[float, Field(ge=0.01, le=1)] = 1.0
    """The share of a GPU that a one-worker run takes."""
    parallel: Maybe[Count] = None
    """Runs at once. By default as many as fit."""
    launcher: Word[Literal["auto", "train", "direct"]] = "auto"
    """train (Ray Train), direct (in the Tune actor) or auto, which is direct for one CPU worker."""
    micro_batch: Maybe[Count] = None
    """Rows in one forward pass. By default chosen to fit, once for the sweep."""
    compile: bool = False
    """Apply torch.compile to each block, or on a CPU to a small LangFlow's whole loss."""
    checkpoint_every: Count = 1000
    """Steps between checkpoints."""
    log_every: Maybe[Count] = None
    """Steps between logged values. By default 1% of the plan, and at most 100."""
    keep: Several[Count] = ()
    """Steps whose checkpoints are written and never pruned."""
    retries: Whole = 2
    """Restarts in a row, without a new checkpoint, before a run counts as failed."""
    stall_after: Maybe[Positive] = None
    """Seconds without a step before a run is restarted. By default 20 of its slowest steps, and at least 120."""
    stop_grace: Maybe[Annotated[float, Field(ge=0)]] = None
    """Seconds that a run gets to write a checkpoint when it is stopped. By default from its last write."""
    tokens_per_s: Maybe[Positive] = None
    """A worker's measured training speed, for the hours in `sweep plan`."""

    @property
    def uses_ray_train(self) -> bool:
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
    step: Maybe[Count] = None
    """The step that tables compare. By default the last evaluated."""
    metric: Word[str] = GEN_PPL.name
    """The headline: a built-in metric, or one of eval.metrics."""
    entropy: Maybe[Positive] = None
    """The entropy at which GenPPL is matched, in nats a token. By default real text's."""
    interval: Word[Literal["pooled", "paired"]] = "pooled"
    """The interval that tables and findings use: pooled or paired."""
    margin: Amount = "2%"
    """The largest negligible effect. For a metric that is no ratio it is in that metric's unit, where 2% is 0.02."""


class RunSpec(Settings):
    """All that one variant sets. With a seed, it is a run."""

    formulation: Annotated[SerializeAsAny[FormulationSettings], BeforeValidator(chosen_formulation)] = (
        LangFlowSettings()
    )
    model: ModelSettings = ModelSettings()
    shortcut: ShortcutSettings = ShortcutSettings()
    self_cond: SelfCondSettings = SelfCondSettings()
    data: DataSettings = DataSettings()
    train: TrainSettings = TrainSettings()
    eval: EvalSettings = EvalSettings()
    resources: ResourceSettings = ResourceSettings()
    report: ReportSettings = ReportSettings()

    _plugins: frozenset[str] = PrivateAttr(default_factory=registry.preferred.get)

    def chosen(self, kind: str) -> list[Part]:
        value = attrgetter(KINDS[kind].chosen_by)(self)
        names = [value] if isinstance(value, str) else value
        return [registry.find(kind, name, self._plugins) for name in names]

    def options_of(self, part: Part) -> Settings:
        kind = KINDS[part.kind]
        options: Settings = attrgetter(kind.options_at)(self)
        return options if kind.shapes_the_run else dict(options).get(part.name, Settings())

    @property
    def parts(self) -> dict[str, Part]:
        """Those of the run's identity, by kind."""
        return {name: self.chosen(name)[0] for name, kind in KINDS.items() if kind.shapes_the_run}

    @property
    def plugin_ids(self) -> tuple[str, ...]:
        """The plugins of the run's identity."""
        return tuple(sorted({part.origin.plugin_id for part in self.parts.values() if part.origin}))

    @property
    def traits(self) -> Traits:
        return self.chosen("formulation")[0].traits

    @property
    def subclasses_plaid(self) -> bool:
        return self.traits.own_shortcut and self.chosen("formulation")[0].origin is not None

    @property
    def evaluated_steps(self) -> tuple[int, ...]:
        """The steps due now. Those past `stop_at` wait, and those before a continued run's start are its parent's."""
        steps = set(self.eval.steps or [self.train.steps])
        if self.eval.every:
            steps.update(range(self.eval.every, self.train.steps + 1, self.eval.every))
        return tuple(sorted(step for step in steps if self.train.first_step < step <= self.train.last_step))

    @model_validator(mode="after")
    def _within_the_plan(self) -> Self:
        train = self.train
        named = {
            "train.stop_at": [train.last_step],
            "train.warmup_from": [train.warmup_from],
            "train.decay_from": [train.decay_from or 0],
            "eval.steps": self.eval.steps,
            "resources.keep": self.resources.keep,
        }
        for key, steps in named.items():
            if max(steps, default=0) > train.steps:
                raise SettingError(
                    f"{key} names step {max(steps)}, past the end at train.steps ({train.steps}). "
                    "Lower it, give a share such as 100%, or raise train.steps.",
                    key,
                    "train.steps",
                )
        if train.first_step >= train.last_step:
            raise SettingError(
                f"train.continue_from starts at step {train.first_step}, but the run ends at {train.last_step}.",
                "train.continue_from.step",
                "train.stop_at",
            )
        if self.eval.every and train.steps // self.eval.every > MAX_EVALUATED_STEPS:
            raise SettingError(f"eval.every gives over {MAX_EVALUATED_STEPS} evaluations. Raise it.", "eval.every")
        return self

    @model_validator(mode="after")
    def _parts_agree(self) -> Self:
        parts = self.parts
        if parts["calibration"].uses_value and self.shortcut.value is None:
            raise SettingError("a fixed calibration needs shortcut.value, such as 0.5.", "shortcut.calibration")
        if parts["gate"].uses_value and self.self_cond.value is None:
            raise SettingError("a fixed gate needs self_cond.value, such as 0.5.", "self_cond.gate")
        if self.resources.workers > self.train.batch:
            raise SettingError(
                f"resources.workers ({self.resources.workers}) exceeds the rows in train.batch ({self.train.batch}).",
                "resources.workers",
                "train.batch",
            )
        return self

    @model_validator(mode="after")
    def _fits_the_formulation(self) -> Self:
        if not self.subclasses_plaid:  # Those are checked before a new run only, so that stored ones still open.
            self.check_formulation()
        return self

    def check_formulation(self) -> None:
        for key, reason in self.traits.refused.items():
            group, name = key.split(".")
            settings = getattr(self, group)
            if getattr(settings, name) != type(settings).model_fields[name].default:
                message = f"{key} does not apply to {self.formulation.name}, which {reason}. Remove it."
                raise SettingError(message, key, "formulation.name")
        self.traits.check(self)

    @model_validator(mode="after")
    def _prompt_leaves_room(self) -> Self:
        most = self.data.length - 1 - self.data.framing
        if self.eval.prompt_tokens > most:
            raise SettingError(
                f"eval.prompt_tokens ({self.eval.prompt_tokens}) leaves nothing to generate in a row of "
                f"{self.data.length} (data.length). Lower it to {most} or less.",
                "eval.prompt_tokens",
                "data.length",
            )
        return self

    @property
    def contrasted_metrics(self) -> dict[str, Metric]:
        further = [part.metric for part in self.chosen("metric") if part.metric]
        return {metric.name: metric for metric in (*METRICS.values(), *MATCHED, *further) if metric.contrasted}

    @model_validator(mode="after")
    def _headline_is_measured(self) -> Self:
        if (name := self.report.metric) not in (known := self.contrasted_metrics):
            fix = (
                "List it in eval.metrics."
                if name in registry.names("metric") and name not in METRICS
                else suggest(name, known)
            )
            raise SettingError(f"report.metric: '{name}': not a known value. {fix}", "report.metric")
        if known[name].logarithmic and (doubt := doubtful_ratio(self.report.margin)):
            raise SettingError(f"report.margin: {doubt}", "report.margin")
        return self
