"""TIFF and PNG files of more than eight bits give the same pixels however they are stored."""

import imagecodecs
import numpy as np
import pytest
import tifffile
from PIL import Image

from cdcls import InputError
from cdcls.data import DataSpec, Scale, open_dataset, read_image

RGB = np.random.default_rng(0).integers(0, 256, (20, 34, 3), np.uint8)
GREY = RGB[..., 0]
SCALE = Scale(spans={"integer": (0, 4080), "float": (0, 4080)})


def deep(pixels, dtype=np.uint16):
    return pixels.astype(dtype) * 16


def stored(folder, values, **options):
    tifffile.imwrite(path := folder / "image.tif", values, **options)
    return path


def assert_reads_as(path, expected, scale=SCALE, atol=0):
    np.testing.assert_allclose(read_image(path, scale), np.broadcast_to(np.atleast_3d(expected), RGB.shape), atol=atol)


@pytest.mark.parametrize("dtype", [np.uint16, np.int16, np.uint32, np.float16, np.float32, np.float64])
@pytest.mark.parametrize(
    "options",
    [
        {},
        {"byteorder": ">"},
        {"byteorder": ">", "compression": "zlib"},
        {"compression": "lzw", "predictor": True, "rowsperstrip": 3},
        {"tile": (16, 16), "bigtiff": True},
    ],
    ids=str,
)
def test_type_order_compression_and_planes_do_not_matter(tmp_path, dtype, options):
    assert_reads_as(stored(tmp_path, deep(GREY, dtype), **options), GREY)
    assert_reads_as(stored(tmp_path, deep(RGB, dtype), photometric="rgb", **options), RGB)
    planes = deep(RGB, dtype).transpose(2, 0, 1)
    assert_reads_as(stored(tmp_path, planes, photometric="rgb", planarconfig="separate", **options), RGB)


def test_white_may_be_zero(tmp_path):
    assert_reads_as(stored(tmp_path, 65535 - deep(GREY), photometric="miniswhite"), GREY)
    assert_reads_as(stored(tmp_path, 1 - deep(GREY, np.float32), photometric="miniswhite"), GREY)
    assert_reads_as(stored(tmp_path, 255 - GREY, photometric="miniswhite"), GREY)


@pytest.mark.parametrize("colour", [RGB, GREY], ids=["rgb", "grey"])
@pytest.mark.parametrize("opaque", [4095, 65535])
def test_transparency_is_laid_over_white(tmp_path, colour, opaque):
    shown = np.resize([1, 1, 0.5, 0], (*GREY.shape, 1))
    expected = np.atleast_3d(colour) * shown + 255 * (1 - shown)
    straight = np.dstack([deep(colour), shown * opaque]).astype(np.uint16)
    options = {"photometric": "rgb" if colour is RGB else "minisblack", "planarconfig": "contig"}
    assert_reads_as(stored(tmp_path, straight, extrasamples=["unassalpha"], **options), expected, atol=1)
    with pytest.raises(InputError, match="premultiplied"):
        read_image(stored(tmp_path, straight, extrasamples=["assocalpha"], **options))
    (path := tmp_path / "image.png").write_bytes(imagecodecs.png_encode(straight))
    assert_reads_as(path, expected, atol=1)


def test_alpha_is_no_part_of_the_scale(tmp_path):
    for name in "ab":
        (tmp_path / name).mkdir()
        stored(tmp_path / name, np.dstack([deep(RGB), np.full(GREY.shape, 65535, np.uint16)]), photometric="rgb")
    assert open_dataset(DataSpec(path=str(tmp_path))).spans == [("integer", (0, 4095))]


@pytest.mark.parametrize("orientation", range(1, 9))
def test_a_deep_image_is_turned_as_pillow_turns_one_of_eight_bits(tmp_path, orientation):
    tags = [(274, "H", 1, orientation)]
    expected = np.asarray(Image.open(stored(tmp_path, RGB, extratags=tags, compression="zlib")))
    np.testing.assert_array_equal(read_image(stored(tmp_path, deep(RGB), extratags=tags), SCALE), expected)


@pytest.mark.parametrize("values", [RGB, deep(RGB)], ids=["8 bits", "16 bits"])
@pytest.mark.parametrize("overview_first", [False, True])
def test_an_overview_is_passed_over(tmp_path, values, overview_first):
    pages = [(values, 0), (values[::2, ::2], 1)]
    with tifffile.TiffWriter(path := tmp_path / "image.tif") as file:
        for page, kind in reversed(pages) if overview_first else pages:
            file.write(page, photometric="rgb", subfiletype=kind)
    assert_reads_as(path, RGB)


@pytest.mark.parametrize(
    ("values", "options", "message"),
    [
        (np.stack([deep(GREY)] * 2), {}, "several pages"),
        (np.stack([GREY] * 2), {}, "several pages"),
        (deep(RGB), {"photometric": "minisblack", "planarconfig": "contig"}, r"multi-band TIFF \(3 bands\)"),
        (GREY.astype(np.complex64), {}, "neither grey nor RGB"),
        (deep(np.dstack([RGB, GREY])), {"photometric": "separated"}, "neither grey nor RGB"),
        (deep(GREY), {"photometric": "palette", "colormap": np.zeros((3, 2**16), np.uint16)}, "neither grey nor RGB"),
    ],
)
def test_what_is_not_one_picture_is_refused(tmp_path, values, options, message):
    with pytest.raises(InputError, match=message):
        read_image(stored(tmp_path, values, **options))


@pytest.mark.filterwarnings("ignore:::PIL.TiffImagePlugin")
@pytest.mark.parametrize("options", [{}, {"compression": "lzw", "rowsperstrip": 4}, {"tile": (16, 16)}], ids=str)
def test_a_file_that_is_cut_short_is_refused(tmp_path, options):
    raw = (path := stored(tmp_path, deep(RGB), **options)).read_bytes()
    for length in range(4, len(raw) - 8, 97):
        path.write_bytes(raw[:length])
        with pytest.raises(InputError, match=r"image\.tif"):
            read_image(path)
