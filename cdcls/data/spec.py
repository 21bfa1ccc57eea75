"""How a user points at a dataset, and the list of images that every layout is read into."""

import codecs
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple

from pydantic import Field, field_validator, model_validator

from cdcls.schema import Settings

BUILTIN_PREFIX = "builtin:"


class DataSpec(Settings):
    path: str = Field(min_length=1)
    """A folder or a label file."""
    split: str | None = None
    """Which split to read where there are several. The default is `train`; a target's file list, `novel`."""
    layout: Literal["auto", "folders"] = "auto"
    """`folders` takes each subfolder for a class, whatever else lies there."""
    images: str | None = None
    """The folder of a label file's images, if they are not beside or below it."""
    path_column: str | None = None
    """A table's column of image paths, if its name is not a common one."""
    label_column: str | None = None
    """A table's column of labels."""
    group_column: str | None = None
    """A table's column of groups; `none` ignores groups."""
    sheet: str | None = None
    """A workbook's sheet."""
    encoding: str | None = None
    """A table's encoding, if it is neither Unicode nor Windows-1252."""
    skip_unreadable: bool = False
    """Leave out missing, unlabelled and damaged images instead of stopping."""
    skip_small_classes: bool = False
    """Leave out classes that are too small for the episodes instead of stopping."""

    @model_validator(mode="before")
    @classmethod
    def _read_bare_path(cls, given: Any) -> Any:
        return {"path": given} if isinstance(given, str) else given

    @field_validator("encoding")
    @classmethod
    def _check_encoding(cls, name: str | None) -> str | None:
        try:
            b"a".decode(name or "utf-8", errors="replace")
        except LookupError:
            raise ValueError(f"{name!r} is no text encoding. Use a name such as cp1251 or shift_jis.") from None
        return name and codecs.lookup(name).name


class Entry(NamedTuple):
    path: str
    label: str
    group: str | None = None
    order: str | None = None
    """Sorts the images of a class, in place of the file's name."""


@dataclass
class Listing:
    layout: str
    entries: list[Entry]
    problems: list[str] = field(default_factory=list)
    """One per image that is listed but cannot be used."""
    notes: list[str] = field(default_factory=list)
    """Choices made while reading that the user should know of."""
