"""DICOM files as scanners write them."""

import imagecodecs
import numpy as np
import pydicom
import pytest
from pydicom import uid

from cdcls import InputError
from cdcls.data import DataSpec, Scale, open_dataset, read_image
from cdcls.data.layouts import walk_images

GREY = np.random.default_rng(0).permutation(256).reshape(16, 16)


def at_depth(bits):
    return np.rint(GREY / 255 * (2**bits - 1)).astype(np.uint16)


def write(path, values, bits=12, colours="MONOCHROME2", **tags):
    file = pydicom.Dataset()
    file.SOPClassUID = uid.SecondaryCaptureImageStorage
    file.set_pixel_data(values, colours, bits)
    file.update(tags)
    path.parent.mkdir(parents=True, exist_ok=True)
    file.save_as(path, enforce_file_format=True)
    return path


def compress(path, syntax, frame):
    file = pydicom.dcmread(path)
    file.PixelData = pydicom.encaps.encapsulate([bytes(frame)], fragments_per_frame=2)
    file["PixelData"].VR = "OB"
    file.file_meta.TransferSyntaxUID = syntax
    file.save_as(path)
    return path


def opened(root, **options):
    return open_dataset(DataSpec(path=str(root), **options))


def grey(path, *scale):
    return np.asarray(read_image(path, *scale))[..., 0]


def test_dense_tissue_is_bright(tmp_path):
    np.testing.assert_array_equal(grey(write(tmp_path / "a.dcm", at_depth(12))), GREY)
    np.testing.assert_array_equal(grey(write(tmp_path / "a.dcm", 4095 - at_depth(12), colours="MONOCHROME1")), GREY)


def test_each_depth_has_its_own_scale(tmp_path):
    for name, bits in (("a/0", 12), ("a/1", 12), ("b/0", 16), ("b/1", 10)):
        write(tmp_path / f"{name}.dcm", at_depth(bits), bits)
    write(dim := tmp_path / "dim" / "0.dcm", at_depth(12) // 2)
    dataset = opened(tmp_path)
    for path in dataset.paths[:4]:
        np.testing.assert_array_equal(grey(path, dataset.scale), GREY)
    np.testing.assert_allclose(grey(dim, dataset.scale), GREY / 2, atol=1)
    assert "12-bit DICOMs are read from 0 (black) to 4095 (white)" in dataset.notes[0]
    assert ", and 16-bit DICOMs are read from 0 (black) to 65535" in dataset.notes[0]
    assert opened(tmp_path, grey_range=(0, 65535)).spans == [("float", (0, 65535))]


def test_the_scale_of_one_depth_suits_only_that_depth(tmp_path):
    for name in "ab":
        write(tmp_path / "data" / name / "0.dcm", at_depth(12))
    dataset = opened(tmp_path / "data")
    np.testing.assert_array_equal(grey(write(tmp_path / "new.dcm", at_depth(16), 16), dataset.scale), GREY)

    released = Scale(spans={"float": (0, 8190)})  # as in an export of format 2
    for scale in (released, dataset.for_model(released).scale):
        np.testing.assert_allclose(grey(dataset.paths[0], scale), GREY / 2, atol=1)


def test_hounsfield_units_share_a_scale_at_any_depth(tmp_path):
    units = GREY * 8 - 1024
    write(tmp_path / "a" / "0.dcm", (units + 1024).astype(np.uint16), RescaleSlope=1, RescaleIntercept=-1024)
    write(tmp_path / "b" / "0.dcm", units.astype(np.int16), 16)
    write(tmp_path / "c" / "0.dcm", units.clip(0).astype(np.uint16), 16, Modality="CT")
    dataset = opened(tmp_path)
    for path, expected in zip(dataset.paths, [GREY, GREY, GREY.clip(128)], strict=True):
        np.testing.assert_allclose(grey(path, dataset.scale), expected, atol=1)


@pytest.mark.parametrize(("centres", "contrast"), [([40, 40, [40, 600], None], 24), ([10, 20, 30, 40], 1)])
def test_a_window_that_most_files_share_gets_most_of_the_greys(tmp_path, centres, contrast):
    for name, tissue, centre in zip(["a/0", "a/1", "b/0", "b/1"], [30, 30, 40, 40], centres, strict=True):
        units = np.tile(np.array([-1000, -500, tissue, 1000, 2000], np.int16), (5, 1))
        write(tmp_path / f"{name}.dcm", units, 16, Modality="CT", WindowCenter=centre, WindowWidth=80)
    dataset, cached = opened(tmp_path), opened(tmp_path)
    stored = Scale.parse(dataset.scale.model_dump(mode="json"))
    first, last = (grey(path, stored)[0].astype(int) for path in dataset.paths[::3])
    assert cached.scale == stored and last[2] - first[2] == pytest.approx(contrast, abs=1)
    assert (first[0], first[-1]) == (0, 255) and np.diff(first).min() > 10  # lung and bone are still told apart


def test_a_patients_files_are_a_group(tmp_path):
    for number, name in enumerate(["a/0", "a/1", "b/0", "b/1"]):
        write(tmp_path / "named" / f"{name}.dcm", at_depth(12) // (number + 1), PatientID=f"P{number % 3}")
        write(tmp_path / "anonymous" / f"{name}.dcm", at_depth(12) // (number + 1), PatientID="ANON")
    assert opened(tmp_path / "named").groups == ["P0", "P1", "P2", "P0"]
    assert opened(tmp_path / "named", group_column="none").groups == opened(tmp_path / "anonymous").groups == [None] * 4


@pytest.mark.parametrize("name", ["IM0001", "1.2.840.10008.77", "I10.001", "MR.0004.IMA"])
def test_a_file_needs_no_suffix(tmp_path, name):
    paths = [str(write(tmp_path / label / name, at_depth(12))) for label in "ab"]
    write(tmp_path / "a" / "DICOMDIR", at_depth(12))
    (tmp_path / "a" / "README").write_text("Scans. " * 50)
    assert opened(tmp_path).paths == list(walk_images(tmp_path)) == paths
    (tmp_path / "labels.csv").write_text(f"file,label\na/{name},x\n/elsewhere/b/{name},y\n")
    assert opened(tmp_path).class_counts() == {"x": 1, "y": 1}


@pytest.mark.parametrize(
    ("syntax", "encode", "error"),
    [
        (uid.JPEGLosslessSV1, lambda values: imagecodecs.jpeg8_encode(values, lossless=True, bitspersample=12), 0),
        (uid.JPEGLossless, lambda values: imagecodecs.ljpeg_encode(values, bitspersample=12), 0),
        (uid.JPEGLSLossless, imagecodecs.jpegls_encode, 0),
        (uid.JPEGExtended12Bit, lambda values: imagecodecs.jpeg8_encode(values, 100, bitspersample=12), 1),
    ],
)
def test_compressed_pixels_are_read_unless_cut_short(tmp_path, syntax, encode, error):
    path, frame = write(tmp_path / "a.dcm", at_depth(12)), encode(at_depth(12))
    np.testing.assert_allclose(grey(compress(path, syntax, frame)), GREY, atol=error)
    with pytest.raises(InputError, match="cut short"):
        read_image(compress(path, syntax, frame[:-100]))


def test_lossless_jpeg_may_be_signed_or_in_colour(tmp_path):
    signed = (GREY * 8 - 1024).astype(np.int16)
    frame = imagecodecs.jpeg8_encode(signed.view(np.uint16) & 4095, lossless=True, bitspersample=12)
    path = compress(write(tmp_path / "a.dcm", signed), uid.JPEGLosslessSV1, frame)
    np.testing.assert_array_equal(grey(path, Scale(spans={"float": (-1024, 1016)})), GREY)

    rgb = np.dstack([GREY, GREY.T, 255 - GREY]).astype(np.uint8)
    frame = imagecodecs.jpeg8_encode(rgb, lossless=True, colorspace="RGB", outcolorspace="RGB")
    path = compress(write(tmp_path / "a.dcm", rgb, 8, "RGB"), uid.JPEGLosslessSV1, frame)
    np.testing.assert_array_equal(read_image(path), rgb)
