"""The error for an image that cannot be read, and the limit on an image's size."""

MAX_PIXELS = 175_000_000
TOO_LARGE = f"the image has more than {MAX_PIXELS:,} pixels; scale it down"


class UnreadableImage(Exception):
    """The message says what is wrong with the file and what to do, without naming it."""


def check_pixels(count: int) -> None:
    if count > MAX_PIXELS:
        raise UnreadableImage(TOO_LARGE)
