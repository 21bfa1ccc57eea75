import errno
import io
import os
import re
import shutil
import struct
import subprocess
import sys
import zlib

import numpy as np
import pytest
from PIL import Image, ImageOps
from torchvision import transforms

from cdcls import InputError
from cdcls.data import DataSpec, cache_root, evaluation_pixels, evaluation_view, open_dataset, read_image
from tests.toys import cli, write_dataset

GREY = np.kron(np.array([[0, 255, 0], [255, 255, 0]], np.uint8), np.ones((16, 16), np.uint8))


def encoded(image, kind, **options):
    image.save(raw := io.BytesIO(), kind, **options)
    return raw.getvalue()


@pytest.mark.parametrize(
    ("mode", "suffix"),
    [
        ("L", "png"),
        ("P", "png"),
        ("1", "png"),
        ("LA", "png"),
        ("RGBA", "png"),
        ("CMYK", "jpg"),
        ("CMYK", "tif"),
        ("RGB", "bmp"),
        ("RGB", "webp"),
        ("RGB", "avif"),
        ("RGBA", "tif"),
        ("1", "tif"),
    ],
)
def test_every_mode_decodes_to_the_same_rgb(tmp_path, mode, suffix):
    Image.fromarray(GREY).convert(mode).save(
        path := tmp_path / f"image.{suffix}", lossless=True, **{"quality": 100} if suffix == "avif" else {}
    )
    np.testing.assert_allclose(read_image(path), GREY[..., None].repeat(3, 2), atol=2)


@pytest.mark.parametrize("suffix", ["jpg", "png", "tif"])
def test_exif_rotation_is_applied(tmp_path, suffix):
    exif = Image.Exif()
    exif[0x0112] = 6
    Image.fromarray(np.rot90(GREY)).save(path := tmp_path / f"image.{suffix}", exif=exif)
    np.testing.assert_allclose(np.array(read_image(path))[..., 0], GREY, atol=2)


@pytest.mark.parametrize("orientation", range(1, 9))
def test_an_image_is_turned_as_pillow_turns_it_and_only_once(tmp_path, orientation):
    exif = Image.Exif()
    exif[0x0112] = orientation
    Image.effect_noise((5, 3), 50).save(path := tmp_path / "image.png", exif=exif)
    expected = ImageOps.exif_transpose(Image.open(path)).convert("RGB")
    np.testing.assert_array_equal(read_image(path), expected)
    np.testing.assert_array_equal(read_image(read_image(path)), expected)


@pytest.mark.filterwarnings("ignore:::PIL.TiffImagePlugin")
@pytest.mark.parametrize(
    "bad_tag",
    [(0x011A, 2, 4, b"72\0\0"), (0x8769, 2, 4, b"abc\0"), (0x0131, 2, 500, b"\xff\xff\0\0"), (0x0131, 99, 1, bytes(4))],
    ids=["text for a number", "text for a pointer", "beyond the end", "unknown type"],
)
def test_a_bad_exif_tag_costs_neither_the_image_nor_its_rotation(tmp_path, bad_tag):
    tags = struct.pack("<HHII", 0x0112, 3, 1, 6) + struct.pack("<HHI4s", *bad_tag)
    exif = b"Exif\0\0II*\0" + struct.pack("<IH", 8, 2) + tags + bytes(4)
    Image.fromarray(np.rot90(GREY)).save(path := tmp_path / "image.jpg", exif=exif)
    np.testing.assert_allclose(np.array(read_image(path))[..., 0], GREY, atol=2)


@pytest.mark.parametrize("suffix", ["jpg", "png", "webp"])
def test_exif_data_that_are_nonsense_are_passed_over(tmp_path, suffix):
    Image.fromarray(GREY).save(path := tmp_path / f"image.{suffix}", exif=b"Exif\0\0nonsense", lossless=True)
    np.testing.assert_allclose(np.array(read_image(path))[..., 0], GREY, atol=2)


@pytest.mark.parametrize(("top", "suffix"), [(65535, "png"), (4095, "tif"), (255, "png")])
def test_sixteen_bit_grey_is_scaled_not_clipped(tmp_path, top, suffix):
    ramp = np.arange(256).reshape(16, 16)
    Image.fromarray(np.rint(ramp * top / 255).astype(np.uint16)).save(path := tmp_path / f"image.{suffix}")
    np.testing.assert_array_equal(np.array(read_image(path))[..., 0], ramp)


@pytest.mark.parametrize("size", [16, 20, 112, 224])
def test_the_evaluation_view_is_torchvisions(size):
    image = Image.fromarray(np.random.default_rng(0).integers(0, 256, (50, 70, 3), np.uint8))
    resized = transforms.Resize([int(1.15 * size)] * 2)(image)
    np.testing.assert_array_equal(evaluation_view(image, size), transforms.CenterCrop(size)(resized))


def thirteen_bands():
    tags = {256: 1, 257: 1, 258: 16, 262: 1, 273: 8, 277: 13, 279: 26}
    entries = b"".join(struct.pack("<HHII", tag, 4, 1, value) for tag, value in tags.items())
    return b"II*\0" + struct.pack("<I", 34) + bytes(26) + struct.pack("<H", len(tags)) + entries + bytes(4)


def enormous_png():
    png, header = (
        encoded(Image.new("L", (1, 1)), "PNG"),
        b"IHDR" + struct.pack(">IIBBBBB", 50_000, 50_000, 8, 0, 0, 0, 0),
    )
    return png[:12] + header + struct.pack(">I", zlib.crc32(header)) + png[33:]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"", "empty"),
        (encoded(Image.effect_noise((64, 64), 50), "JPEG")[:-300], "truncated"),
        (encoded(Image.effect_noise((64, 64), 50), "PNG")[:-300], "truncated"),
        (b"version https://git-lfs.github.com/spec/v1\n", "Git LFS"),
        (thirteen_bands(), "multi-band TIFF (13 bands)"),
        (b"\0\0\0\x18ftypheic" + bytes(40), "damaged"),
        (bytes(128) + b"DICM" + bytes(40), "this DICOM file holds no image"),
        (enormous_png(), "more than 175,000,000 pixels"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_file_is_named_with_its_fault(tmp_path, content, message):
    (path := tmp_path / "bad.tif").write_bytes(content)
    with pytest.raises(InputError, match=rf"bad\.tif.*{re.escape(message)}"):
        read_image(path)


def test_a_bad_file_stops_a_command_unless_it_is_skipped(toys, tmp_path):
    root = write_dataset(tmp_path / "data", classes=2)
    (root / "class1" / "bad.tif").touch()
    (problem,) = cli("data", "check", root, "--queries", 3, "--json", status=2).json()["problems"]
    assert "bad.tif" in problem and "empty" in problem
    evaluate = ["evaluate", toys.backbone, "--data", root, "--way", 2, "--queries", 3, "--episodes", 5, "--json"]
    assert "bad.tif" in cli(*evaluate, status=2).err
    assert cli(*evaluate, "--skip-unreadable").json()["results"][0]["skipped_images"] == 1


def test_heic_is_read_with_the_extra_and_named_without(tmp_path, monkeypatch):
    import pillow_heif

    root = write_dataset(tmp_path / "data", classes=2, per_class=1)
    pillow_heif.from_pillow(Image.fromarray(GREY)).save(path := root / "class0" / "a.HEIC", quality=-1)
    with monkeypatch.context() as without:
        without.setitem(sys.modules, "pillow_heif", None)
        assert "pip install pillow-heif" in cli("data", "check", root, status=2).out
    assert len(open_dataset(DataSpec(path=str(root)))) == 3  # so the problem was not cached
    np.testing.assert_allclose(np.array(read_image(path))[..., 0], GREY, atol=2)


def test_a_passing_read_error_is_not_remembered(tmp_path, monkeypatch):
    def failing(path, *_, **__):
        raise OSError(errno.EIO, "Input/output error")

    root = write_dataset(tmp_path / "data", classes=2, per_class=2)
    with monkeypatch.context() as outage:
        outage.setattr("cdcls.data.decoding.open", failing, raising=False)
        assert "Input/output error" in cli("data", "check", root, status=2).out
    assert len(open_dataset(DataSpec(path=str(root)))) == 4


def test_another_decoder_does_not_use_the_old_ones_caches(tmp_path, monkeypatch):
    monkeypatch.setenv("CDCLS_CACHE", str(tmp_path / "cache"))
    root = write_dataset(tmp_path / "data", classes=2, per_class=2)
    assert_cache_is_true(root)
    for module in ("scan", "dataset"):
        monkeypatch.setattr(f"cdcls.data.{module}.DECODER", "next")
    assert_cache_is_true(root)
    assert [len(list(cache_root().glob(pattern))) for pattern in ("scans/*.json", "pixels/*.u8")] == [2, 2]


def assert_cache_is_true(root):
    dataset = open_dataset(DataSpec(path=str(root)))
    expected = [evaluation_view(read_image(path), 8) for path in sorted(root.glob("*/*"))]
    np.testing.assert_array_equal(evaluation_pixels(dataset, 8), expected)


def test_the_cache_follows_changed_added_and_removed_files(tmp_path):
    root = write_dataset(tmp_path / "data", classes=2, per_class=3)
    Image.new("RGB", (9, 9), "red").save(changed := root / "class0" / "new.bmp")
    assert_cache_is_true(root)
    before = changed.stat()
    Image.new("RGB", (9, 9), "blue").save(changed)
    os.utime(changed, ns=(before.st_atime_ns, before.st_mtime_ns))  # the same size and date
    assert_cache_is_true(root)
    shutil.move(changed, root / "class1")
    assert_cache_is_true(root)
    (root / "class0" / "c0_001.png").unlink()
    assert_cache_is_true(root)


@pytest.mark.slow
def test_the_cache_survives_a_kill_and_two_builders_and_can_be_moved_and_cleared(tmp_path, monkeypatch):
    monkeypatch.setenv("CDCLS_CACHE", str(tmp_path / "cache"))
    root = write_dataset(tmp_path / "data", classes=2, per_class=100)
    build = f"from cdcls.data import *; evaluation_pixels(open_dataset(DataSpec(path={str(root)!r})), 8)"
    killed = f"import os, cdcls.data.dataset as pixels; pixels.read_image = lambda *_: os._exit(9); {build}"
    assert subprocess.run([sys.executable, "-c", killed]).returncode == 9
    assert list(cache_root().glob("pixels/.*.partial"))
    assert [builder.wait() for builder in [subprocess.Popen([sys.executable, "-c", build]) for _ in range(2)]] == [0, 0]
    assert not list(cache_root().glob("pixels/.*.partial"))

    monkeypatch.setenv("CDCLS_CACHE", str(cache_root().rename(tmp_path / "moved")))
    (file,) = cache_root().glob("pixels/*.u8")
    written = file.stat().st_mtime_ns
    assert_cache_is_true(root)
    assert file.stat().st_mtime_ns == written
    (cache_root() / "mine.txt").touch()
    cli("data", "cache", "--clear")
    assert [path.name for path in cache_root().iterdir()] == ["mine.txt"]


def test_only_its_owner_can_enter_the_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("CDCLS_CACHE", str(tmp_path))
    (tmp_path / "pixels").mkdir(mode=0o755)
    np.savez(tmp_path / "data.npz", images=np.arange(32, dtype=np.uint8).reshape(2, 4, 4), labels=[0, 1])
    evaluation_pixels(open_dataset(DataSpec(path=str(tmp_path / "data.npz"))), 8)
    assert [(tmp_path / name).stat().st_mode & 0o777 for name in ("pixels", "scans", "unpacked")] == [0o700] * 3
