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


def relit(image, rng):
    """The same picture 15 to 20% darker or brighter, cut by about 1%, resized, and saved as a JPEG."""
    size = np.array(image.size)
    box = (*(size * rng.uniform(0, 0.013, 2)), *(size * rng.uniform(0.987, 1, 2)))
    small = image.resize(tuple((size * rng.uniform(0.7, 0.95)).astype(int)), Image.Resampling.BILINEAR, box)
    _rgb(np.asarray(small) * (1 + rng.choice([-1, 1]) * rng.uniform(0.15, 0.2))).save(
        saved := io.BytesIO(), "JPEG", quality=85
    )
    return Image.open(saved)


def casting(rng, side=96):
    """A grey, round part in a fixture. All have the same rings, and differ only a little in their shine."""
    y, x = np.mgrid[-1 : 1 : side * 1j, -1 : 1 : side * 1j] + rng.normal(0, 0.015, (2, 1, 1))
    pixels = np.full((side, side), 180.0)
    for radius, level in ((0.85, 90), (0.75, 150), (0.55, 60), (0.45, 170), (0.25, 30)):
        shine = level * rng.uniform(0.93, 1.07) + 12 * np.cos(2 * np.arctan2(y, x) + rng.uniform(0, 6))
        pixels = np.where(np.hypot(x, y) < radius, shine, pixels)
    return _rgb(gaussian_filter(pixels, 0.5) + rng.normal(0, 2, pixels.shape))


def write_noise(folder, objects, rng, copies=False):
    """Three images of each numbered object, in three classes that mean nothing, as CLASS/OBJECT_SHOT in any format.

    An object's images have only their colours in common, as a patient's may. With `copies` they are near copies.
    """
    for number in objects:
        own, place = np.random.default_rng(number), folder / "abc"[number % 3]
        place.mkdir(parents=True, exist_ok=True)
        colour = own.uniform(50, 160, 3)
        sources = [own] if copies else [rng] * 3
        images = [_rgb(colour + 80 * gaussian_filter(each.normal(size=(32, 32)), 1.5)[..., None]) for each in sources]
        images += [relit(images[0], rng) for _ in range(3 - len(images))]
        for index, image in enumerate(images):
            image.save(place / f"{number:04}_{index}.{rng.choice(['png', 'bmp'])}")
    return folder


def objects_of(paths):
    return np.array([int(path.rpartition("/")[2][:4]) for path in paths])


def _rgb(pixels):
    return Image.fromarray(pixels.clip(0, 255).astype(np.uint8)).convert("RGB")
