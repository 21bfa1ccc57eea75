"""A picture of what the model will see: a row per class."""

from pathlib import Path

import numpy as np
from PIL import Image, ImageDraw, ImageFont

from cdcls.data.dataset import Dataset
from cdcls.data.images import evaluation_view, read_image
from cdcls.errors import InputError

_TILE, _COLUMNS, _CAPTION, _MAX_CLASSES = 96, 10, 22, 200


def write_contact_sheet(dataset: Dataset, path: Path) -> None:
    import matplotlib

    if path.suffix.lower() not in (".png", ".jpg", ".jpeg"):
        raise InputError(f"--contact-sheet is {path}. Give a name that ends in .png or .jpg.")
    font = ImageFont.truetype(Path(matplotlib.get_data_path()) / "fonts/ttf/DejaVuSans.ttf", 13)
    classes = dataset.classes[:_MAX_CLASSES]
    sheet = Image.new("RGB", (_COLUMNS * (_TILE + 2) + 2, len(classes) * (_TILE + _CAPTION) + 2), "white")
    for label, name in enumerate(classes):
        rows, top = np.flatnonzero(dataset.labels == label), label * (_TILE + _CAPTION)
        ImageDraw.Draw(sheet).text((2, top + 4), f"{name} ({len(rows):,})", fill="black", font=font)
        spread = rows[np.linspace(0, len(rows) - 1, min(len(rows), _COLUMNS)).astype(int)]
        for column, row in enumerate(spread):
            tile = Image.fromarray(evaluation_view(read_image(dataset.paths[row], dataset.scale), _TILE))
            sheet.paste(tile, (2 + column * (_TILE + 2), top + _CAPTION))
    path.parent.mkdir(parents=True, exist_ok=True)
    sheet.save(path)
