"""The base of all settings: strict keys, dotted names, and errors that a person can act on."""

import reprlib
from collections.abc import Mapping
from typing import Any, Self, get_args

from pydantic import BaseModel, ConfigDict, ValidationError, model_validator

from cdcls.errors import InputError, suggest


class Settings(BaseModel):
    model_config = ConfigDict(
        frozen=True,
        allow_inf_nan=False,
        coerce_numbers_to_str=True,
        use_attribute_docstrings=True,
        serialize_by_alias=True,
    )

    @model_validator(mode="before")
    @classmethod
    def _check_keys(cls, given: Any) -> Any:
        fields = {field.alias or name: field for name, field in cls.model_fields.items()}
        for key, value in given.items() if isinstance(given, dict) else ():
            if key not in fields:
                raise ValueError(f"unknown key {key!r}. {suggest(str(key), fields)}")
            annotation = fields[key].annotation
            if isinstance(value, bool) and bool not in (annotation, *get_args(annotation)):
                raise ValueError(
                    f"{key} cannot be {str(value).lower()}, because it is not a switch. Give it a number or text, as "
                    "its default is."
                )
        return given

    @classmethod
    def parse(cls, given: Any, where: str = "") -> Self:
        """Validate, or raise an `InputError` that has a line per mistake, each starting with `where`."""
        try:
            return cls.model_validate(given)
        except ValidationError as error:
            raise InputError(_explain(error, given, where)) from None

    def inert(self, trial: Any) -> set[str]:
        """For a group of a trial's settings: those that have no effect on its training, given the others."""
        return set()

    def dotted(self) -> dict[str, Any]:
        return flatten(self.model_dump(mode="json"))

    def replace(self, values: Mapping[str, Any], where: str = "") -> Self:
        """A copy with some settings, given by dotted name, changed."""
        return self.parse(nest(self.dotted() | dict(values)), where)


def flatten(tree: Mapping[str, Any]) -> dict[str, Any]:
    flat: dict[str, Any] = {}
    for key, value in tree.items():
        if isinstance(value, Mapping):
            flat |= {f"{key}.{name}": leaf for name, leaf in flatten(value).items()}
        else:
            flat[key] = value
    return flat


def nest(flat: Mapping[str, Any]) -> dict[str, Any]:
    tree: dict[str, Any] = {}
    for name, value in flat.items():
        *parents, leaf = name.split(".")
        node = tree
        for parent in parents:
            node = node.setdefault(parent, {})
            if not isinstance(node, dict):
                raise InputError(f"{name}: {parent!r} already has the value {node!r}. Remove one of the two.")
        node[leaf] = value
    return tree


def _explain(error: ValidationError, given: Any, where: str) -> str:
    complaints: dict[str, list[str]] = {}
    for detail in error.errors():
        # Pydantic's location also names the branches of unions: keep the parts that the user wrote.
        keys, node = [], given
        for part in detail["loc"]:
            if isinstance(node, dict) and part in node:
                keys.append(str(part))
                node = node[part]
        place, message = ".".join(keys), detail["msg"].removeprefix("Value error, ")
        if detail["type"] == "missing":
            message = f"add the key {detail['loc'][-1]!r}"
        elif detail["type"] in ("model_type", "dict_type"):
            message = f"{reprlib.repr(node)} should be a mapping of keys to values"
        elif detail["type"] != "value_error":
            place, message = f"{place} is {reprlib.repr(node)}", message.replace("Input should", "it should")
        elif message.startswith(f"{place}."):
            place = ""
        complaints.setdefault(place, []).append(message)
    return "\n".join(
        ": ".join(filter(None, [where, place, ", or ".join(dict.fromkeys(messages))]))
        for place, messages in complaints.items()
    )
