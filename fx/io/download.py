"""Downloading and caching of named datasets."""

import logging
from pathlib import Path

from fx.runtime.files import UNWRITABLE_ERRNOS, get_cache_directory, make_temporary_cache
from fx.runtime.progress import make_progress_bar
from fx.runtime.suppression import suppress_logs

_FILE_NAMES = (
    "train-images-idx3-ubyte.gz",
    "train-labels-idx1-ubyte.gz",
    "t10k-images-idx3-ubyte.gz",
    "t10k-labels-idx1-ubyte.gz",
)
MIRRORS = {
    "mnist": (
        "https://ossci-datasets.s3.amazonaws.com/mnist/",
        "http://yann.lecun.com/exdb/mnist/",
    ),
    "fashion-mnist": ("http://fashion-mnist.s3-website.eu-central-1.amazonaws.com/",),
}
CHECKSUMS = {
    "mnist": (
        "f68b3c2dcbeaaa9fbdd348bbdeb94873",
        "d53e105ee54ea40749a09fcbcd1e9432",
        "9fb629c4189551a2d022fa330f9573f3",
        "ec29112dd5afa0611ce80d1b7f02629c",
    ),
    "fashion-mnist": (
        "8d4fb7e6c68d591d4c3dfef9ec88bf0d",
        "25c81989df183df01b3e8a0aad5dffbe",
        "bef4ecab320f06d8554ea6380940ec79",
        "bb300cfdad3c16e7a12a480ee83cd310",
    ),
}


def fetch_dataset(name: str) -> list[Path]:
    """Return the IDX files of the dataset `name`, downloading any that are missing or corrupt."""
    try:
        return _fetch_files(get_cache_directory(), name)
    except ConnectionError:
        raise
    except OSError:  # The cache is full or read-only.
        return _fetch_files(make_temporary_cache(), name)


def _fetch_files(directory: Path, name: str) -> list[Path]:
    files = zip(_FILE_NAMES, CHECKSUMS[name], strict=True)
    return [_download_file(MIRRORS[name], directory / name / file, md5) for file, md5 in files]


def _download_file(mirrors: tuple[str, ...], path: Path, checksum: str) -> Path:
    import pooch

    errors = []
    for mirror in mirrors:
        url = mirror + path.name
        try:
            with (
                suppress_logs(pooch.get_logger(), min_level=logging.WARNING),
                make_progress_bar(path.name, 1, "bytes") as bar,  # pooch sets its total
            ):
                pooch.retrieve(url, f"md5:{checksum}", path.name, path.parent, progressbar=bar)
            return path
        except (OSError, ValueError) as error:
            if getattr(error, "errno", None) in UNWRITABLE_ERRNOS or not path.parent.is_dir():
                raise OSError(f"cannot write {path}: {error}") from None
            errors.append(f"{mirror}: {'wrong checksum' if 'MD5' in str(error) else error}")
    raise ConnectionError(
        f"could not download {path.name} ({'; '.join(errors)}). "
        f"Put {', '.join(_FILE_NAMES)} in {path.parent} manually"
    )
