"""The settings that choose parts and hold their options, made from the table of kinds."""

from collections.abc import Callable
from functools import cache
from typing import Annotated, Any, TypeVar

from pydantic import AfterValidator, BeforeValidator, Field, SerializeAsAny, ValidationInfo, create_model

from langdit import registry
from langdit.registry.kinds import KINDS, Kind
from langdit.values import SettingError, Settings, Several, fold_case

Group = TypeVar("Group", bound=Settings)


@cache
def _by_name(*options: tuple[str, type[Settings]]) -> type[Settings]:
    fields: dict[str, Any] = {name: (model, Field(default={}, validate_default=True)) for name, model in options}
    # A spec without plugins must pickle, which a class made at run time does not.
    return create_model("Options", __base__=Settings, **fields) if fields else Settings


def _options_model(kind: Kind, chosen: Any) -> type[Settings]:
    """The class of the kind's group of options, given the value of the setting that chooses."""
    if not kind.is_list:
        return registry.find(kind.name, chosen).options
    parts = (registry.find(kind.name, name) for name in chosen)
    return _by_name(*((part.name, part.options) for part in parts if part.takes_options))


def _fields(kind: Kind) -> dict[str, Any]:
    chooser = kind.chosen_by.partition(".")[2]
    options = kind.options_at.partition(".")[2]

    def validate_options(given: Any, info: ValidationInfo) -> Settings:
        if chooser not in info.data:
            return Settings()  # The part's name has its own error.
        return _options_model(kind, info.data[chooser]).model_validate(given or {})

    name: Any = Annotated[str, AfterValidator(lambda name: registry.find(kind.name, fold_case(name)).name)]
    where = ", under its name" if kind.is_list else ""
    description = f"The options of the part that `{kind.chosen_by}` chooses{where}."
    return {
        chooser: (
            Several[name] if kind.is_list else name,
            Field(default=kind.default or kind.default_list, description=kind.description),
        ),
        options: (
            Annotated[SerializeAsAny[Settings], BeforeValidator(validate_options)],
            Field(default=None, validate_default=True, description=description),
        ),
    }


def with_parts(group: str) -> Callable[[type[Group]], type[Group]]:
    """Adds to a group of settings the two that each of its kinds of part has: the choice, and the options."""
    kinds = [kind for kind in KINDS.values() if kind.chosen_by.startswith(f"{group}.")]
    fields = {name: field for kind in kinds for name, field in _fields(kind).items()}

    def extend(base: type[Group]) -> type[Group]:
        return create_model(base.__name__, __base__=base, __module__=base.__module__, __doc__=base.__doc__, **fields)

    return extend


def chosen_formulation(value: Any) -> Any:
    """Validates the `formulation` group with the options class of the formulation that it names."""
    if not isinstance(value, dict):
        return value
    name = value.get("name", KINDS["formulation"].default)
    try:
        part = registry.find("formulation", str(fold_case(name)))
    except ValueError as error:
        raise SettingError(f"formulation.name: '{name}': {error}", "formulation.name") from None
    return part.options.model_validate({**value, "name": part.name})
