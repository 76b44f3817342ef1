"""Matches `train.init_from` and `train.freeze` with a model's weights, and refuses whatever does not fit."""

from collections.abc import Collection, Iterator, Sequence
from pathlib import Path

from langdit.config.content_hashes import ContentHasher
from langdit.config.dotted import flatten, show
from langdit.config.settings import RunSpec
from langdit.config.source_files import SourceFiles
from langdit.config.stored_weights import StoredTensor, StoredWeights
from langdit.errors import InputError
from langdit.formulations.weights.freezing import Weight
from langdit.formulations.weights.patterns import matching, nearest, shortened
from langdit.formulations.weights.sources import read_stored_weights
from langdit.registry.kinds import KINDS
from langdit.sweep import costs
from langdit.sweep.start import Start, WeightGroup
from langdit.text import listed
from langdit.values import SettingError

_PATH = "train.init_from.path"
_ONLY = "train.init_from.only"
_FREEZE = "train.freeze"
_MOST_NAMED = 6
_SEE_NAMES = "`langdit sweep plan --weights` lists a model's weights."
_UNSEEN_IN_SHAPES = ("formulation.name", "formulation.codebook_scale", "model.heads")
"""With the choices of layers, these change what a network computes from weights of the same shapes."""


def _chosen(key: str, patterns: Sequence[str], names: Collection[str], owner: str) -> list[str]:
    for pattern in patterns:
        if not matching([pattern], names):
            advice = f"{nearest(pattern, names)} {_SEE_NAMES}" if names else "It has none."
            raise SettingError(f"{key}: '{pattern}' matches no weight of {owner}. {advice}", key)
    return matching(patterns, names)


def _check_tensor(name: str, tensor: StoredTensor, weight: Weight, spec: RunSpec, origin: str) -> None:
    problem = None
    if tensor.shape != weight.shape:
        problem = (
            f"has the shape {list(tensor.shape)}, and the model's has {list(weight.shape)}. "
            f"Change the model's size, or leave it out with {_ONLY}."
        )
    elif weight.is_float and not tensor.is_float:
        problem = "does not hold floating-point numbers. If it is quantised, save its real values."
    elif weight.is_parameter and not tensor.is_finite:
        problem = "holds values that are not finite in float32."
    elif name == "embedding" and tensor.has_zero_row and spec.formulation.name in ("langflow", "plaid"):
        problem = "has a row of zeros, which cannot be scaled to the codebook's norm. Give that row other values."
    if problem:
        raise SettingError(f"train.init_from: {name} in {origin} {problem}", _PATH, _ONLY)


def _loaded(spec: RunSpec, weights: Sequence[Weight], stored: StoredWeights) -> dict[Weight, StoredTensor]:
    """The stored tensor of each weight that is loaded. Any name of a tied weight loads it."""
    by_name = {name: weight for weight in weights for name in weight.names}
    names = _chosen(_ONLY, spec.train.init_from.only, stored.tensors, stored.origin) or list(stored.tensors)
    if not names:
        raise SettingError(f"train.init_from: {stored.origin} holds no weights.", _PATH)
    if strangers := [name for name in names if name not in by_name]:
        raise SettingError(
            f"train.init_from: the model has no place for {listed(shortened(strangers, stored.tensors), _MOST_NAMED)} "
            f"of {stored.origin}. {nearest(strangers[0], by_name)} Choose what to load with {_ONLY}, or save the "
            f"weights under the model's names. {_SEE_NAMES}",
            _PATH,
            _ONLY,
        )
    loaded: dict[Weight, StoredTensor] = {}
    for name in names:
        weight = by_name[name]
        tensor = stored.tensors[name]
        _check_tensor(name, tensor, weight, spec, stored.origin)
        if loaded.setdefault(weight, tensor).checksum != tensor.checksum:
            raise SettingError(
                f"train.init_from: {listed(weight.names)} are one tied weight in the model, and differ in "
                f"{stored.origin}. Choose one of them with {_ONLY}.",
                _PATH,
                _ONLY,
            )
    return loaded


def _is_by_token(weight: Weight, spec: RunSpec) -> bool:
    """Whether it has an entry for each token, and perhaps one for a mask. A block's width may be that by chance."""
    is_inner = all(name.startswith("network.") and not name.startswith("network.head.") for name in weight.names)
    return not is_inner and not {spec.model.vocab_rows, spec.model.vocab_rows + 1}.isdisjoint(weight.shape)


def _check_tokens(spec: RunSpec, loaded: Collection[Weight], stored: StoredWeights, hasher: ContentHasher) -> list[str]:
    """Refuses rows that stand for other tokens. Gives a warning if that cannot be known."""
    tables = [weight.names[0] for weight in loaded if _is_by_token(weight, spec)]
    if tables and stored.vocabulary is None:
        return [f"the rows of {listed(tables)} are taken to be in the tokenizer's order. {stored.origin} does not say."]
    if tables and stored.vocabulary != hasher.vocabulary(spec.data):
        raise SettingError(
            f"train.init_from: {stored.origin} was trained with other tokens, so the rows of {listed(tables)} would "
            f"stand for the wrong ones. Use its tokenizer, or leave those weights out with {_ONLY}. If the order is "
            f"right all the same, give the file itself: {stored.file.path}.",
            _PATH,
            _ONLY,
            "data.tokenizer",
        )
    return []


def _other_settings(spec: RunSpec, loaded: Collection[Weight], stored: StoredWeights) -> Iterator[str]:
    """Changing these may be the experiment, so they are warned of and not refused."""
    ours = flatten(spec)
    layers = {kind.chosen_by: kind.default for kind in KINDS.values() if kind.chosen_by.startswith("model.")}
    theirs = layers | stored.settings if stored.settings else {}  # A checkpoint lacks the kinds that came after it.
    compared = [key for key in (*_UNSEEN_IN_SHAPES, *layers) if key in ours and key in theirs]
    differing = [f"{key}: {show(theirs[key])}" for key in compared if theirs[key] != ours[key]]
    names = [name for weight in loaded for name in weight.names]
    if differing and matching(["network.blocks"], names):
        yield f"the loaded weights were trained with {listed(differing)}, so here they may compute something else."
    if spec.traits.has_shortcut and spec.shortcut.warmup and matching(["network.head"], names):
        yield "the shortcut is ramped in from zero again, under a loaded head. To keep it on, set shortcut.warmup to 0."


def _frozen(spec: RunSpec, weights: Sequence[Weight]) -> list[Weight]:
    parameters = {name: weight for weight in weights if weight.is_parameter for name in weight.names}
    frozen = {parameters[name] for name in _chosen(_FREEZE, spec.train.freeze, parameters, "the model")}
    if frozen and all(weight in frozen for weight in weights if weight.learns):
        raise SettingError(f"{_FREEZE} matches every weight, so nothing would be trained. Leave some out.", _FREEZE)
    return [weight for weight in weights if weight in frozen]


def _refuse_cutting_off(spec: RunSpec, weights: Sequence[Weight], fresh_and_frozen: Sequence[Weight]) -> None:
    """A fresh layer may start at zero, and if it is frozen there, nothing before it matters."""
    held = [weight.names[0] for weight in fresh_and_frozen]
    if not held or spec.train.continue_from:  # A continued run has no fresh weights.
        return
    zeros, idle = costs.cut_off(spec, held)
    if idle:
        every_name = [weight.names[0] for weight in weights]
        raise SettingError(
            f"{_FREEZE}: {listed(zeros, _MOST_NAMED)} would stay at zero, so "
            f"{listed(shortened(idle, every_name), _MOST_NAMED)} would have no effect and could not learn. "
            "Load what you freeze with train.init_from, or let what starts at zero train.",
            _FREEZE,
        )


def _group(chosen: Collection[Weight], weights: Sequence[Weight]) -> WeightGroup:
    names = [name for weight in weights if weight in chosen for name in weight.names]
    every_name = [name for weight in weights for name in weight.names]
    return WeightGroup(names=tuple(shortened(names, every_name)), parameters=sum(each.parameters for each in chosen))


def plan_start(spec: RunSpec, hasher: ContentHasher, sources: SourceFiles) -> Start:
    """Works out how a spec's weights start. Raises SettingError for whatever does not fit."""
    weights = costs.model_weights(spec).weights
    frozen = _frozen(spec, weights)
    if spec.train.init_from.path is None:
        _refuse_cutting_off(spec, weights, frozen)
        return Start(fresh=_group(weights, weights), frozen=_group(frozen, weights))
    try:
        stored = sources.stored_weights(Path(spec.train.init_from.path), read_stored_weights)
    except InputError as error:
        raise SettingError(f"train.init_from: {error}", _PATH) from None
    loaded = _loaded(spec, weights, stored)
    _refuse_cutting_off(spec, weights, [weight for weight in frozen if weight not in loaded])
    return Start(
        file=stored.file,
        origin=stored.origin,
        keys={weight.names[0]: tensor.key for weight, tensor in loaded.items()},
        loaded=_group(loaded, weights),
        fresh=_group([weight for weight in weights if weight not in loaded], weights),
        frozen=_group(frozen, weights),
        warnings=(*_check_tokens(spec, loaded, stored, hasher), *_other_settings(spec, loaded, stored)),
    )
