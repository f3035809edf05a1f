"""Changing settings by dotted keys, with errors that name the key."""

from collections.abc import Iterator, Mapping
from types import NoneType, UnionType
from typing import Any, TypeVar, Union, get_args, get_origin

from pydantic import BaseModel, ValidationError

from bench.errors import BenchError, unknown

S = TypeVar("S", bound=BaseModel)


def keys_of(model: type[BaseModel]) -> dict[str, Any]:
    """Every dotted key that names one value, with its type."""
    keys: dict[str, Any] = {}
    for name, field in model.model_fields.items():
        kind = field.annotation
        if isinstance(kind, type) and issubclass(kind, BaseModel):
            keys |= {f"{name}.{key}": inner for key, inner in keys_of(kind).items()}
        elif get_origin(kind) is not dict:
            keys[name] = kind
    return keys


def changed(settings: S, changes: Mapping[str, object], prefix: str = "") -> S:
    """`settings` with those of the dotted `changes` that it has."""
    table, kinds = settings.model_dump(), keys_of(type(settings))
    for key in changes.keys() & kinds.keys():
        value = _from_text(changes[key], kinds[key])
        for part in reversed(key.split(".")):
            value = {part: value}
        assert isinstance(value, dict)
        table = merged(table, value)
    return validated(type(settings), table, "in --set", prefix)


def differences(before: BaseModel, after: BaseModel) -> dict[str, Any]:
    """The dotted keys whose values differ, with their new values."""
    old = dict(flat(before.model_dump(mode="json")))
    return {key: value for key, value in flat(after.model_dump(mode="json")) if old.get(key) != value}


def merged(base: Mapping[str, Any], over: Mapping[str, Any]) -> dict[str, Any]:
    both = {key for key in over if isinstance(base.get(key), dict) and isinstance(over[key], dict)}
    return {**base, **over, **{key: merged(base[key], over[key]) for key in both}}


def validated(model: type[S], table: Mapping[str, Any], where: str, prefix: str = "") -> S:
    """A nested table may give only some of its values; the rest keep their defaults."""
    nested = {name: field.default for name, field in model.model_fields.items()}
    defaults = {name: value.model_dump() for name, value in nested.items() if isinstance(value, BaseModel)}
    try:
        return model.model_validate(merged(defaults, table))
    except ValidationError as error:
        problem = error.errors()[0]
        key = prefix + ".".join(map(str, problem["loc"]))
        if problem["type"] == "extra_forbidden":
            raise unknown(f"key {where}:", key, [prefix + key for key in keys_of(model)]) from error
        cause = problem["msg"].removeprefix("Value error, ")
        subject = f"settings {where}" if key == prefix else f"value {where}: {key} = {problem['input']!r}"
        raise BenchError(f"Bad {subject}. {cause}.") from error


def _from_text(value: object, kind: Any) -> object:
    if not isinstance(value, str):
        return value
    if NoneType in get_args(kind) and value.lower() in ("none", "null"):
        return None
    options = get_args(kind) if get_origin(kind) in (Union, UnionType) else [kind]
    if all(option is NoneType or get_origin(option) in (tuple, list) for option in options):
        return [item.strip(" '\"") for item in value.strip("[]()").split(",") if item.strip()]
    return value


def flat(table: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    for key, value in table.items():
        if isinstance(value, dict):
            yield from flat(value, f"{prefix}{key}.")
        else:
            yield f"{prefix}{key}", value
