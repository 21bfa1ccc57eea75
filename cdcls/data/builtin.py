"""Small datasets made from installed packages, for the demo."""

import string
from pathlib import Path

import numpy as np
from PIL import Image, ImageDraw, ImageFilter, ImageFont

from cdcls.data.cache import cached
from cdcls.errors import InputError, suggest

_FONTS = [
    *("DejaVuSans", "DejaVuSans-Bold", "DejaVuSans-Oblique", "DejaVuSansMono", "DejaVuSerif"),
    *("DejaVuSerif-Bold", "DejaVuSerif-Italic", "STIXGeneral", "STIXGeneralBol", "STIXGeneralItalic"),
]


def builtin_folder(name: str) -> Path:
    writers = {"letters": _write_letters, "coarse-letters": _write_coarse_letters, "digits": _write_digits}
    if name not in writers:
        raise InputError(f"There is no built-in dataset {name!r}. {suggest(name, writers)}")
    return cached(f"builtin/{name}-1", writers[name])


def _write_letters(folder: Path) -> None:
    """The 26 capitals in ten of matplotlib's fonts."""
    import matplotlib

    fonts = Path(matplotlib.get_data_path()) / "fonts" / "ttf"
    for letter in string.ascii_uppercase:
        (folder / letter).mkdir(parents=True)
        for font in _FONTS:
            image = Image.new("L", (64, 64))
            face = ImageFont.truetype(fonts / f"{font}.ttf", 56)
            ImageDraw.Draw(image).text((32, 32), letter, fill=255, font=face, anchor="mm")
            image.save(folder / letter / f"{font}.png")


def _write_coarse_letters(folder: Path) -> None:
    """The same letters, each tilted a little and reduced to 8 × 8 pixels, as the digits are."""
    generator = np.random.default_rng(0)
    _write_letters(folder)
    for path in sorted(folder.glob("*/*.png")):
        with Image.open(path) as image:
            tilted = image.filter(ImageFilter.MaxFilter(3)).rotate(generator.uniform(-15, 15))
        coarse = Image.new("L", (8, 8))
        coarse.paste(tilted.crop(tilted.getbbox()).resize((6, 8), Image.Resampling.BOX), (1, 0))
        coarse.save(path)


def _write_digits(folder: Path) -> None:
    """Fifty of each of scikit-learn's 8 × 8 handwritten digits (Alpaydin and Kaynak, UCI)."""
    from sklearn.datasets import load_digits

    digits = load_digits()
    for digit in range(10):
        (folder / str(digit)).mkdir(parents=True)
        for number, pixels in enumerate(digits.images[digits.target == digit][:50]):
            image = Image.fromarray(np.rint(pixels * 255 / 16).astype(np.uint8))
            image.save(folder / str(digit) / f"{number:02}.png")
