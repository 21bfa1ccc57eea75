"""Images with near copies whose objects are known: simulated parts, and further shots of any image."""

import io

import numpy as np
from PIL import Image, ImageDraw
from scipy.ndimage import gaussian_filter

DEFECTS = ("sound", "scratch", "pit")


def surface(rng, defect="sound", side=128, depth=25):
    """A part's ground surface, with a mottle of its own, and a defect that is `depth` grey levels darker."""
    mottle = sum(scale * gaussian_filter(rng.normal(size=(side, side)), scale) for scale in (1, 2.5, 8))
    marks = Image.new("L", (side, side))
    centre = rng.uniform(0.25, 0.75, 2) * side
    if defect == "scratch":
        angle = rng.uniform(0, np.pi)
        reach = side / 6 * np.array([np.cos(angle), np.sin(angle)])
        ImageDraw.Draw(marks).line([*(centre - reach), *(centre + reach)], fill=1, width=2)
    elif defect == "pit":
        ImageDraw.Draw(marks).circle(tuple(centre), side / 25, fill=1)
    return _rgb(rng.uniform(110, 150) + rng.uniform(10, 25) * mottle - depth * np.asarray(marks, float))


def nut(rng, turn, side=128):
    """A nut in a fixture, turned by up to so many degrees. All nuts have the same outline and a faint surface."""
    outline = Image.new("L", (3 * side, 3 * side))
    centre, draw = tuple(1.5 * side + rng.normal(0, 4, 2)), ImageDraw.Draw(outline)
    draw.regular_polygon((*centre, 1.2 * side), 6, rotation=rng.uniform(0, turn), fill=255)
    draw.circle(centre, 0.4 * side, fill=0)
    inside = np.asarray(outline.reduce(3)) / 255
    grain = 15 * gaussian_filter(rng.normal(size=inside.shape), 1.5)
    return _rgb(40 + inside * (130 + grain) + rng.normal(0, 1.5, inside.shape))


def shot(image, rng):
    """Another exposure: moved by up to 3%, tilted, zoomed, lit from a side, resized, and saved as a JPEG."""
    size, margin = np.array(image.size), rng.uniform(0.06, 0.07)
    moved = rng.uniform(-0.03, 0.03, 2)
    box = (*(size * (moved + margin)), *(size * (moved + 1 - margin)))
    width, height = (size * rng.uniform(0.6, 1)).astype(int)
    tilted = image.rotate(rng.uniform(-1.5, 1.5), Image.Resampling.BILINEAR)
    pixels = np.asarray(tilted.resize((width, height), Image.Resampling.BILINEAR, box)) / 255
    slope = np.tensordot(rng.uniform(-0.25, 0.25, 2), np.mgrid[-1 : 1 : height * 1j, -1 : 1 : width * 1j], 1)
    lit = 255 * pixels ** rng.uniform(0.7, 1.4) * rng.uniform(0.5, 1.2) * (1 + slope[..., None])
    saved = io.BytesIO()
    _rgb(lit + rng.normal(0, 1.5, lit.shape)).save(saved, "JPEG", quality=int(rng.integers(60, 95)))
    return Image.open(saved)


def write_shots(folder, objects, shots, rng):
    """So many shots of each (class, image), as CLASS/OBJECT_SHOT.png."""
    for number, (name, image) in enumerate(objects):
        (folder / name).mkdir(parents=True, exist_ok=True)
        for index in range(shots):
            shot(image, rng).save(folder / name / f"{number:04}_{index}.png", compress_level=1)
    return folder


def objects_of(paths):
    return np.array([int(path.rpartition("/")[2][:4]) for path in paths])


def _rgb(pixels):
    return Image.fromarray(pixels.clip(0, 255).astype(np.uint8)).convert("RGB")
