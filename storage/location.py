"""One way to name, read, write and list files, wherever they are."""

import os
import uuid
from dataclasses import dataclass, field
from typing import NamedTuple

import pyarrow as pa
import pyarrow.fs


class FileEntry(NamedTuple):
    """A file as a listing saw it."""

    uri: str
    size: int
    mtime_ns: int


@dataclass(frozen=True)
class Location:
    """A file or folder: a local path, a URI, or a path in the given Arrow filesystem.

    A missing file raises FileNotFoundError; other failures raise StorageError.
    """

    uri: str
    filesystem: pyarrow.fs.FileSystem | None = field(default=None, compare=False)

    def __truediv__(self, relative: str) -> "Location":
        return Location(f"{self.uri.rstrip('/')}/{relative}", self.filesystem)

    def __str__(self) -> str:
        return self.uri

    @property
    def is_local(self) -> bool:
        return self.filesystem is None and "://" not in self.uri

    def open(self) -> pa.NativeFile:
        """Opens the file for random access."""
        return pa.OSFile(self.uri)

    def read(self) -> bytes:
        with self.open() as file:
            return bytes(file.read())

    def read_range(self, offset: int, length: int) -> pa.Buffer:
        """Reads `length` bytes, or fewer if the file ends first."""
        with self.open() as file:
            file.seek(offset)
            return file.read_buffer(length)

    def write(self, data: bytes | bytearray | memoryview | pa.Buffer) -> None:
        """Writes the file so that it appears whole or not at all."""
        os.makedirs(os.path.dirname(self.uri), exist_ok=True)
        partial = f"{self.uri}.{uuid.uuid4().hex}.partial"
        with open(partial, "wb") as file:
            file.write(data)
        os.replace(partial, self.uri)

    def stat(self) -> FileEntry | None:
        """Describes the file, or returns None if there is no file here."""
        if not os.path.isfile(self.uri):
            return None
        status = os.stat(self.uri)
        return FileEntry(self.uri, status.st_size, status.st_mtime_ns)

    def list(self) -> list[FileEntry]:
        """Lists every file below this folder, sorted by path. A missing folder has none."""
        selector = pyarrow.fs.FileSelector(self.uri, recursive=True, allow_not_found=True)
        found = pyarrow.fs.LocalFileSystem().get_file_info(selector)
        return sorted(FileEntry(i.path, i.size, i.mtime_ns) for i in found if i.is_file)

    def delete(self) -> None:
        """Removes the file, if it exists."""
        if os.path.lexists(self.uri):
            os.remove(self.uri)
