import hashlib
import shutil
import threading
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer

import pytest
from PIL import Image
from torchvision.datasets import caltech, eurosat, utils

from tests.toys import cli


@pytest.fixture
def served(tmp_path, monkeypatch):
    """torchvision's downloaders, with only the address and the checksum pointed at a server of our own."""
    for folder in (
        "euro/2750/River",
        "euro/2750/Forest",
        *(f"cal/101_ObjectCategories/{name}" for name in ("ant", "bass", "BACKGROUND_Google")),
    ):
        (tmp_path / folder).mkdir(parents=True)
        Image.new("RGB", (8, 8)).save(tmp_path / folder / "image_0001.jpg")
    site = tmp_path / "site"
    shutil.make_archive(site / "EuroSAT", "zip", tmp_path / "euro")
    shutil.make_archive(tmp_path / "outer/caltech-101/101_ObjectCategories", "gztar", tmp_path / "cal")
    shutil.make_archive(site / "caltech-101", "zip", tmp_path / "outer")
    checksums = {file.name: hashlib.md5(file.read_bytes()).hexdigest() for file in site.iterdir()}

    with ThreadingHTTPServer(("127.0.0.1", 0), partial(SimpleHTTPRequestHandler, directory=site)) as server:

        def download(url, md5, **options):
            name = url.rpartition("/")[2]
            utils.download_and_extract_archive(
                f"http://127.0.0.1:{server.server_port}/{name}", md5=checksums[name], **options
            )

        for module in (caltech, eurosat):
            monkeypatch.setattr(module, "download_and_extract_archive", download)
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield site
        server.shutdown()


def test_fetch_leaves_class_folders_where_the_quick_study_looks(served, tmp_path, monkeypatch):
    from search.study import load_study

    monkeypatch.chdir(tmp_path)
    assert cli("data", "fetch", "caltech101", "eurosat").out.split() == ["data/Caltech101", "data/EuroSAT"]
    quick = load_study("quick")
    assert cli("data", "check", quick.source.path, "--json").json()["classes"] == {"ant": 1, "bass": 1}
    assert cli("data", "check", quick.targets["EuroSAT"].path, "--json").json()["classes"] == {"Forest": 1, "River": 1}
    shutil.rmtree(served)
    cli("data", "fetch", "eurosat")


def test_a_damaged_download_leaves_nothing(served, tmp_path):
    (served / "EuroSAT.zip").write_text("cut short")
    assert "could not be downloaded" in cli("data", "fetch", "eurosat", "--to", tmp_path / "data", status=1).err
    assert not list((tmp_path / "data").iterdir())
