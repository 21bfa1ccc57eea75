"""The errors that users see, and the phrases that their messages share."""

import errno
from collections.abc import Iterable
from difflib import get_close_matches


class InputError(ValueError):
    """A file or an argument is wrong. The message names the place, the value and the remedy."""


class WrongReturnError(InputError):
    """A user's head or hook returned what it must not. The message names it."""


class StudyFailed(RuntimeError):
    """The study could not go on. Its folder holds what was finished, and running it again resumes."""


def is_full_disk(error: BaseException) -> bool:
    return isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EDQUOT)


def suggest(name: str, known: Iterable[str]) -> str:
    """The sentence to put after "unknown NAME": the nearest known name, or else all of them."""
    known = list(known)
    tails = [candidate for candidate in known if candidate.endswith(f".{name}")]
    close = tails or get_close_matches(name.lower(), known, n=1)
    return f"Did you mean {close[0]!r}?" if close else f"Choose from: {', '.join(known)}."


def first_few(items: Iterable[object], limit: int = 5, separator: str = ", ") -> str:
    """The first few items, and a count of the rest."""
    texts = [str(item) for item in items]
    rest = [f"and {len(texts) - limit:,} more"] if len(texts) > limit else []
    return separator.join(texts[:limit] + rest)


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 'es' if noun.endswith('s') else 's'}"
