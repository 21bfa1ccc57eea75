"""How a user points at a dataset, and the list of images that every layout is read into."""

import codecs
import re
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple, Self

from pydantic import Field, field_validator, model_validator

from cdcls.bucket import address_of, is_address
from cdcls.schema import Settings
from cdcls.storage import refuse_address

BUILTIN_PREFIX = "builtin:"


class DataSpec(Settings):
    path: str = Field(min_length=1)
    """A folder or a label file, also in a bucket: `s3://…` or `gs://…`."""
    split: str | None = None
    """Which split to read where there are several. The default is `train`; a target's file list, `novel`. `all`
    reads every row of a table."""
    layout: Literal["auto", "folders"] = "auto"
    """`folders` takes each subfolder for a class, whatever else lies there."""
    include: tuple[str, ...] = ()
    """Read only the images that match one of these patterns, such as `*.jpg`, or lie in a folder that does."""
    exclude: tuple[str, ...] = ()
    """Leave out the files and folders that match one of these patterns, such as `*_thumb.*` or `rejects`."""
    max_per_class: int | None = Field(None, ge=1)
    """Read at most so many images of each class, to try something small. They are drawn by name, always the same."""
    class_depth: int | None = Field(None, ge=1, le=20)
    """The classes are the folders so many levels down, as `Greek/alpha` at 2. Label files are ignored."""
    label_pattern: str | None = None
    """A regular expression whose first group is an image's label. It sees the file's name or, if it has a slash, the
    path below `path`. Label files are ignored."""
    group_pattern: str | None = None
    """The same for an image's group."""
    keep_masks: bool = False
    """Read also the files that look like masks of other images."""
    grey_range: tuple[float, float] | None = None
    """The values of 16-bit and float pixels that become black and white. The default comes from the images."""
    images: str | None = None
    """The folder of a label file's images, if they are not beside or below it."""
    path_column: str | None = None
    """A table's column of image paths, if its name is not a common one."""
    label_column: str | None = None
    """A table's column of labels."""
    group_column: str | None = None
    """A table's column of groups; `none` ignores groups, also those of augmented copies."""
    sheet: str | None = None
    """A workbook's sheet."""
    encoding: str | None = None
    """A table's encoding. The default is to detect it."""
    skip_unreadable: bool = False
    """Leave out missing, unlabelled and damaged images instead of stopping."""
    skip_small_classes: bool = False
    """Leave out classes that are too small for the episodes instead of stopping."""

    @property
    def labels_in_paths(self) -> bool:
        return bool(self.class_depth or self.label_pattern)

    @model_validator(mode="before")
    @classmethod
    def _read_bare_path(cls, given: Any) -> Any:
        return {"path": given} if isinstance(given, str) else given

    @field_validator("path", "images")
    @classmethod
    def _check_path(cls, path: str | None) -> str | None:
        if path and is_address(path):
            return address_of(path)
        refuse_address(path or "")
        return path

    @field_validator("include", "exclude", mode="before")
    @classmethod
    def _read_patterns(cls, given: Any) -> Any:
        return [given] if isinstance(given, str) else given

    @field_validator("include", "exclude")
    @classmethod
    def _check_patterns(cls, patterns: tuple[str, ...]) -> tuple[str, ...]:
        for pattern in patterns:
            if pattern.startswith("/") or not pattern.removeprefix("**/").strip("./"):
                raise ValueError(f"{pattern!r} cannot match a path inside the dataset. Give one like *_mask.png.")
        return patterns

    @field_validator("label_pattern", "group_pattern")
    @classmethod
    def _check_expression(cls, pattern: str | None) -> str | None:
        try:
            if pattern is None or re.compile(pattern).groups:
                return pattern
        except re.error as error:
            raise ValueError(f"{pattern} is not a regular expression ({error}). Give one like '^([a-z]+)_'.") from None
        raise ValueError(f"{pattern} captures nothing. Put brackets around the part to take, as in '^([a-z]+)_'.")

    @model_validator(mode="after")
    def _check(self) -> Self:
        if self.grey_range and self.grey_range[0] >= self.grey_range[1]:
            raise ValueError(
                "the grey_range from {:g} to {:g} is empty. Give the lower first.".format(*self.grey_range)
            )
        if self.class_depth and self.label_pattern:
            raise ValueError("class_depth and label_pattern would each give the labels. Remove one of the two.")
        return self

    @field_validator("encoding")
    @classmethod
    def _check_encoding(cls, name: str | None) -> str | None:
        try:
            b"a".decode(name or "utf-8", errors="replace")
        except LookupError:
            raise ValueError(f"{name!r} is not a text encoding. Use a name such as cp1251 or shift_jis.") from None
        return name and codecs.lookup(name).name


class UnlabelledSpec(DataSpec):
    """Any folder of images. They are read as one class."""

    @classmethod
    def like(cls, labelled: DataSpec, path: str) -> Self:
        """The folder, read with those keys of a labelled dataset that are about its images and their groups."""
        keys = {"group_pattern", "group_column", "grey_range", "keep_masks", "skip_unreadable"}
        return cls.parse(labelled.model_dump(include=keys) | {"path": path})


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
    labels_from: Literal["table", "class folders"] | None = None
    """Set for these two, because a folder can hold both. A published dataset's own table does not count."""
