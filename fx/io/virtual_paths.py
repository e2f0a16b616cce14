"""Read-only paths on fsspec file systems: URLs, and the files inside an archive."""

import re
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path, PurePosixPath
from types import SimpleNamespace
from typing import Any, BinaryIO, Self, cast

from fx.exceptions import FxError
from fx.typing import JsonDict

_URL_PATTERN = re.compile(r"([a-zA-Z][a-zA-Z0-9+.-]+)://([^/]*)(.*)", re.DOTALL)
_VERSION_KEYS = ("ETag", "etag", "blob_id", "CRC", "mtime", "LastModified", "last_modified")


def is_url(name: object) -> bool:
    return isinstance(name, str) and _URL_PATTERN.match(name) is not None


def parse_path(name: str) -> Path:
    """Return the path for a local name or a URL. Pass only a URL that the user has named."""
    if not (match := _URL_PATTERN.match(name)):
        return Path(name).expanduser()
    protocol, host, path = match.groups()
    if protocol == "file":
        return Path(host + path)
    from fsspec import url_to_fs

    path, separator, query = path.partition("?") if protocol.startswith("http") else (path, "", "")
    path, prefix = path.rstrip("/"), f"{protocol}://{host.rpartition('@')[2]}"
    try:  # Cached listings would hide changes from a later call in the same process.
        options = {"skip_instance_cache": True, "use_listings_cache": False}
        filesystem, full_path = url_to_fs(f"{protocol}://{host}{path}", **options)
    except (ImportError, ValueError) as error:
        raise FxError(f"cannot open {prefix}{path}: {error}") from None
    mount = _Mount(filesystem, prefix, full_path.removesuffix(path), separator + query)
    return cast(Path, VirtualPath(path or "/", mount=mount))


def mount_archive(path: Path, protocol: str) -> Path:
    """Return the top directory inside the zip or tar file `path`."""
    from fsspec import filesystem
    from fsspec.utils import infer_compression

    options = {"compression": infer_compression(path.name.replace(".tgz", ".gz"))}
    options = options if protocol == "tar" else {}
    archive = filesystem(protocol, fo=path.open("rb"), skip_instance_cache=True, **options)
    return cast(Path, VirtualPath("/", mount=_Mount(archive, str(path))))


def strip_credentials(url: str) -> str:
    """Return `url` without its user name, password and query."""
    return re.sub(r"(?<=://)[^/]*@|\?.*", "", url)


def get_file_version(path: Path) -> str | None:
    """Return a string that changes whenever the file does, or None if the server gives none."""
    if not isinstance(path, VirtualPath):
        return f"{(stat := path.stat()).st_size}:{stat.st_mtime_ns}"
    info = path.get_info()
    return next((f"{info['size']}:{info[key]}" for key in _VERSION_KEYS if key in info), None)


@dataclass
class _Mount:
    """A file system. A path is shown after `prefix`, and opened between `base` and `query`."""

    filesystem: Any
    prefix: str
    base: str = ""
    query: str = ""
    infos: dict[str, JsonDict] = field(default_factory=dict)  # by path


class VirtualPath(PurePosixPath):
    """The reading methods of `Path` on a mounted file system. Its string has no credentials."""

    def __init__(self, *segments: Any, mount: _Mount) -> None:
        super().__init__(*segments)
        self.mount = mount

    def with_segments(self, *segments: Any) -> Self:
        return type(self)(*segments, mount=self.mount)

    def __str__(self) -> str:
        return self.mount.prefix * bool(self.root) + super().__str__()

    def __fspath__(self) -> str:
        raise FxError(f"{self} is in a format that fx reads only from a local file: copy it first")

    def resolve(self) -> Self:
        return self

    def get_info(self) -> JsonDict:
        """Return fsspec's details of the file, from a listing if there was one."""
        if (key := super().__str__()) not in self.mount.infos:
            with self._locate_file() as location:
                self.mount.infos[key] = self.mount.filesystem.info(location)
        return self.mount.infos[key]

    def stat(self) -> SimpleNamespace:
        return SimpleNamespace(st_size=self.get_info()["size"] or 0)

    def exists(self) -> bool:
        with suppress(FileNotFoundError):
            return bool(self.get_info())
        return False

    def is_dir(self) -> bool:
        return not self.name or (self.exists() and self.get_info()["type"] == "directory")

    def is_file(self) -> bool:
        return self.exists() and not self.is_dir()

    def open(self, mode: str = "rb", buffering: int = -1) -> BinaryIO:
        with self._locate_file() as location:
            return self.mount.filesystem.open(location, "rb")

    def read_bytes(self) -> bytes:
        with self._locate_file() as location:
            return self.mount.filesystem.cat_file(location)

    def find_files(self, *, as_glob: bool = False) -> list[Self]:
        """Return the files under this directory, or those that match this glob."""
        filesystem, base = self.mount.filesystem, self.mount.base
        with self._locate_file() as location:
            listing = (filesystem.glob if as_glob else filesystem.find)(location, detail=True)
        infos = {"/" + name.removeprefix(base).lstrip("/"): info for name, info in listing.items()}
        infos = {k: v for k, v in infos.items() if v["type"] == "file" and not k.endswith("/")}
        self.mount.infos |= infos
        return [self.with_segments(name) for name in sorted(infos)]

    @contextmanager
    def _locate_file(self) -> Iterator[str]:
        """Yield the name on the file system. Errors become an `OSError` that names this path."""
        mount = self.mount
        try:
            yield mount.base + super().__str__() + mount.query
        except Exception as error:  # Each file system has its own exception types.
            # The HTTP file system reports every failure as a missing file, with the cause attached.
            cause = error.__cause__ if mount.base.startswith("http") else None
            status = getattr(cause, "status", None if cause else 404)
            if isinstance(error, FileNotFoundError | KeyError) and status == 404:
                raise FileNotFoundError(f"there is no {self}") from None
            reason = strip_credentials(str(cause or error)) or type(error).__name__
            raise OSError(f"cannot read {self}: {reason}") from None
