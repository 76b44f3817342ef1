"""`RunSpec`, which holds all groups of settings, and the checks that span several groups."""

from operator import attrgetter
from typing import Annotated, Self

from pydantic import BeforeValidator, Field, PrivateAttr, SerializeAsAny, model_validator

from langdit import registry
from langdit.config.settings.data import MARKOV, DataSettings
from langdit.config.settings.groups import (
    TRUTH,
    EvalSettings,
    LossSettings,
    ModelSettings,
    ReportSettings,
    ResourceSettings,
    SelfCondSettings,
    ShortcutSettings,
    TrainSettings,
)
from langdit.config.settings.parts import chosen_formulation
from langdit.errors import suggest
from langdit.registry.kinds import KINDS
from langdit.registry.metrics import AT_MATCHED_ENTROPY, CHAIN_COLUMNS, CHAIN_METRICS, METRICS, Metric
from langdit.registry.table import Part
from langdit.registry.traits import FormulationSettings, Traits
from langdit.values import SettingError, Settings, ambiguous_ratio

MAX_EVALUATED_STEPS = 1000


class RunSpec(Settings):
    """All the settings of one variant, validated. With a seed, they make a run.

    Example:
        def __init__(self, spec: plugins.RunSpec):
            self.gain = nn.Parameter(torch.ones(spec.model.width))
    """

    # The default groups are made anew for each spec, since a plugin may replace a default part and bring options.
    formulation: Annotated[SerializeAsAny[FormulationSettings], BeforeValidator(chosen_formulation)] = Field(
        default_factory=lambda: chosen_formulation({})
    )
    """The kind of language model. Each formulation takes only its own settings."""
    model: ModelSettings = Field(default_factory=ModelSettings)
    """The network's size and layers. R2 to R7 are the rungs of the shipped ladder that change a setting."""
    shortcut: ShortcutSettings = Field(default_factory=ShortcutSettings)
    """The shortcut of a Gaussian formulation, which adds the state's likeness to each codebook row to the logits."""
    self_cond: SelfCondSettings = Field(default_factory=SelfCondSettings)
    """Self-conditioning, by which a Gaussian formulation feeds its last prediction back to the network."""
    loss: LossSettings = Field(default_factory=LossSettings)
    """Plugins' changes to the training loss. The held-out likelihood keeps its definition."""
    data: DataSettings = Field(default_factory=DataSettings)
    """Which corpus is read, and how it becomes rows of tokens."""
    train: TrainSettings = Field(default_factory=TrainSettings)
    """The length of training, the optimiser and its schedule."""
    eval: EvalSettings = Field(default_factory=EvalSettings)
    """Which checkpoints are evaluated, and how. Changing these retrains nothing."""
    resources: ResourceSettings = Field(default_factory=ResourceSettings)
    """Where and how a run is executed. These are no part of its identity, so changing them retrains nothing."""
    report: ReportSettings = Field(default_factory=ReportSettings)
    """What tables and findings compare."""

    _plugins: frozenset[str] = PrivateAttr(default_factory=registry.preferred.get)

    def chosen(self, kind: str) -> list[Part]:
        """The parts of a kind that the settings choose: any number for a setting that is a list, and else one."""
        value = attrgetter(KINDS[kind].chosen_by)(self)
        names = [value] if isinstance(value, str) else value
        return [registry.find(kind, name, self._plugins) for name in names]

    def options_of(self, part: Part) -> Settings:
        """The options that the settings give a chosen part."""
        kind = KINDS[part.kind]
        options: Settings = attrgetter(kind.options_at)(self)
        if not kind.is_list:
            return options
        own: Settings = dict(options).get(part.name, Settings())
        return own

    @property
    def parts(self) -> dict[str, Part]:
        """The parts that belong to the run's identity, by kind. Those of a list are under `KIND.NAME`."""
        kinds = [kind for kind in KINDS.values() if kind.in_run_identity]
        return {
            f"{kind.name}.{part.name}" if kind.is_list else kind.name: part
            for kind in kinds
            for part in self.chosen(kind.name)
        }

    @property
    def plugin_ids(self) -> tuple[str, ...]:
        """The ids of the plugins that belong to the run's identity."""
        return tuple(sorted({part.origin.plugin_id for part in self.parts.values() if part.origin}))

    @property
    def traits(self) -> Traits:
        """The traits of the chosen formulation."""
        return self.chosen("formulation")[0].traits

    @property
    def has_decay(self) -> bool:
        """Whether the learning rate decays. A plugin may have replaced the decay `none`."""
        (part,) = self.chosen("decay")
        return part.name != "none" or part.origin is not None

    @property
    def evaluated_steps(self) -> tuple[int, ...]:
        """The steps to evaluate. Those past `stop_at` wait, and those before a continued run are its parent's."""
        steps = set(self.eval.steps or [self.train.steps])
        if self.eval.every:
            steps.update(range(self.eval.every, self.train.steps + 1, self.eval.every))
        return tuple(sorted(step for step in steps if self.train.first_step < step <= self.train.last_step))

    @model_validator(mode="after")
    def _steps_within_training(self) -> Self:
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
        if self.train.decay_floor and not self.has_decay:
            raise SettingError(
                "train.decay_floor would have no effect, since train.decay is none. Choose a decay, or set it to 0.",
                "train.decay_floor",
                "train.decay",
            )
        if self.resources.workers > self.train.batch:
            raise SettingError(
                f"resources.workers ({self.resources.workers}) exceeds the rows in train.batch ({self.train.batch}).",
                "resources.workers",
                "train.batch",
            )
        return self

    def check_formulation(self) -> None:
        """Raises SettingError for a setting that the formulation cannot serve.

        It is called for the settings that users write, and is no validator, so that a stored checkpoint always loads.
        """
        from_plugins = [KINDS[part.kind].chosen_by for part in self.parts.values() if part.origin]
        for key, reason in self.traits.refused.items():
            group, name = key.split(".")
            settings = getattr(self, group)
            value = getattr(settings, name)
            problem = f"{key} does not apply to {self.formulation.name}, which {reason}."
            if value != type(settings).model_fields[name].default:
                raise SettingError(f"{problem} Remove it.", key, "formulation.name")
            if key in from_plugins:
                fix = f"A plugin replaces its default, '{value}'. Give the plugin's part another name."
                raise SettingError(f"{problem} {fix}", key, "formulation.name")
        self.traits.check(self)

    @model_validator(mode="after")
    def _prompt_leaves_room(self) -> Self:
        most = self.data.length - (2 if self.data.framing else 1)
        if self.eval.prompt_tokens > most:
            raise SettingError(
                f"eval.prompt_tokens ({self.eval.prompt_tokens}) leaves nothing to generate in a row of "
                f"{self.data.length} (data.length). Lower it to {most} or less.",
                "eval.prompt_tokens",
                "data.length",
            )
        return self

    @model_validator(mode="after")
    def _truth_is_known(self) -> Self:
        if self.eval.scorer == TRUTH and not self.data.is_markov:
            raise SettingError(
                f"eval.scorer: {TRUTH} is the chain of data.source: {MARKOV}, and other corpora have none. Name a "
                f"scorer such as {EvalSettings().scorer}, or use another scale.",
                "eval.scorer",
                "data.source",
            )
        return self

    @model_validator(mode="after")
    def _metrics_fit_the_source(self) -> Self:
        for part in self.chosen("metric"):
            if part.metric in CHAIN_METRICS and not self.data.is_markov:
                problem = f"eval.metrics: {part.name} needs data.source: {MARKOV}. Remove it, or use another scale."
                raise SettingError(problem, "eval.metrics", "data.source")
            if part.plugin and self.data.is_markov and part.name.startswith(CHAIN_COLUMNS):
                problem = f"a chain's results have a column such as '{part.name}' already."
                raise SettingError(f"eval.metrics: {problem} Give your metric another name.", "eval.metrics")
        return self

    @property
    def chain_metrics(self) -> tuple[Metric, ...]:
        """The metrics that it has because its corpus's truth is known."""
        return CHAIN_METRICS if self.data.is_markov else ()

    @property
    def contrasted_metrics(self) -> dict[str, Metric]:
        """The metrics by which this variant can be compared, by name."""
        further = [*self.chain_metrics, *(part.metric for part in self.chosen("metric") if part.metric)]
        return {
            metric.name: metric for metric in (*METRICS.values(), *AT_MATCHED_ENTROPY, *further) if metric.contrasted
        }

    @model_validator(mode="after")
    def _headline_is_measured(self) -> Self:
        name = self.report.metric
        known = self.contrasted_metrics
        if name not in known:
            can_be_added = name in registry.names("metric") and name not in METRICS
            fix = "List it in eval.metrics." if can_be_added else suggest(name, known)
            if name in [metric.name for metric in CHAIN_METRICS]:
                problem = f"report.metric: {name} needs data.source: {MARKOV}. Choose another metric, or another scale."
                raise SettingError(problem, "report.metric", "data.source")
            raise SettingError(f"report.metric: '{name}': not a known value. {fix}", "report.metric")
        problem = ambiguous_ratio(self.report.margin)
        if known[name].logarithmic and problem:
            raise SettingError(f"report.margin: {problem}", "report.margin")
        return self
