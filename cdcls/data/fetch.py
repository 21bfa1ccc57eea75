"""Downloading public datasets through torchvision, which knows their addresses and checksums."""

import os
import sys
import tempfile
from contextlib import redirect_stdout
from pathlib import Path

from cdcls.errors import InputError, suggest
from cdcls.storage import atomic_write, require_empty_folder

# name → torchvision's class, where it leaves the class folders, and our folder's name
DATASETS = {
    "eurosat": ("EuroSAT", "eurosat/2750", "EuroSAT"),
    "caltech101": ("Caltech101", "caltech101/101_ObjectCategories", "Caltech101"),
}


class DownloadFailed(OSError):
    pass


def fetch(name: str, root: Path | None = None) -> Path:
    """Put a dataset's class folders under `root`, unless they are there already, and return their folder."""
    key = name.lower().replace("-", "")
    if key not in DATASETS:
        raise InputError(f"There is no downloader for {name!r}. {suggest(key, DATASETS)}")
    downloader, inner, folder_name = DATASETS[key]
    folder = (root or Path(os.environ.get("CDCLS_DATA") or "data")) / folder_name
    if folder.is_dir() and any(folder.iterdir()):
        return folder
    require_empty_folder(folder)

    import torchvision

    with atomic_write(folder) as draft, tempfile.TemporaryDirectory(dir=folder.parent, prefix=".fetch-") as scratch:
        try:
            with redirect_stdout(sys.stderr):
                getattr(torchvision.datasets, downloader)(scratch, download=True)
        except Exception as error:  # urllib, gdown and the archive readers have no common base
            raise DownloadFailed(
                f"{name} could not be downloaded ({error}). Try again, or put its class folders in {folder}."
            ) from None
        clutter = Path(scratch, inner, "BACKGROUND_Google")  # Caltech-101's negatives are not a class
        if clutter.exists():
            clutter.rename(Path(scratch, clutter.name))
        Path(scratch, inner).rename(draft)
    return folder
