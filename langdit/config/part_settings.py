"""The settings that choose parts and hold their options, made from the table of kinds."""

from collections.abc import Callable
from functools import cache
from typing import Annotated, Any, TypeVar

from pydantic import AfterValidator, BeforeValidator, Field, SerializeAsAny, ValidationInfo, create_model

from langdit.registry import table as registry
from langdit.registry.built_in import register_built_in_parts
from langdit.registry.kinds import KINDS, Kind
from langdit.values import SettingError, Settings, Several, fold_case

Group = TypeVar("Group", bound=Settings)
register_built_in_parts()


@cache
def _by_name(*options: tuple[str, type[Settings]]) -> type[Settings]:
    fields: dict[str, Any] = {name: (model, Field(default={}, validate_default=True)) for name, model in options}
    # Without a plugin there are none, and then the spec must pickle, which a made class does not.
    return create_model("Options", __base__=Settings, **fields) if fields else Settings


def options_model(kind: Kind, chosen: Any) -> type[Settings]:
    """What the kind's group of options holds, given the value of the setting that chooses."""
    if kind.shapes_the_run:
        return registry.find(kind.name, chosen).options
    parts = (registry.find(kind.name, name) for name in chosen)
    return _by_name(*((part.name, part.options) for part in parts if part.takes_options))


def _fields(kind: Kind) -> dict[str, Any]:
    chooser, options = (setting.partition(".")[2] for setting in (kind.chosen_by, kind.options_at))

    def validate_options(given: Any, info: ValidationInfo) -> Settings:
        if chooser not in info.data:
            return Settings()  # The part's name has its own error.
        return options_model(kind, info.data[chooser]).model_validate(given or {})

    name: Any = Annotated[str, AfterValidator(lambda name: registry.find(kind.name, fold_case(name)).name)]
    where = "" if kind.shapes_the_run else ", under its name"
    return {
        chooser: (
            name if kind.shapes_the_run else Several[name],
            Field(default=kind.default or (), description=kind.description),
        ),
        options: (
            Annotated[SerializeAsAny[Settings], BeforeValidator(validate_options)],
            Field(default=None, validate_default=True, description=f"The {kind.label}'s own settings{where}."),
        ),
    }


def with_parts(group: str) -> Callable[[type[Group]], type[Group]]:
    """Adds to a group of settings the two that each of its kinds of part has: the choice, and the options."""
    kinds = [kind for kind in KINDS.values() if kind.chosen_by.startswith(f"{group}.")]
    fields = {name: field for kind in kinds for name, field in _fields(kind).items()}
    return lambda base: create_model(base.__name__, __base__=base, __module__=base.__module__, **fields)


def chosen_formulation(value: Any) -> Any:
    """A formulation's options stand beside its name, so its whole group is of the class that the name gives."""
    if not isinstance(value, dict):
        return value
    try:
        part = registry.find("formulation", str(fold_case(value.get("name", KINDS["formulation"].default))))
    except ValueError as error:
        raise SettingError(f"formulation.name: '{value['name']}': {error}", "formulation.name") from None
    return part.options.model_validate({**value, "name": part.name})
