"""Finished fits, kept until their build is published, for a rerun or a writer's other ranks."""

import hashlib
import io
import re
import time
import zipfile
from collections.abc import Callable, Mapping

from ..filesystems.backend import partial_path
from ..filesystems.location import FileEntry, Location
from .files import sealed, unsealed
from .layout import FITS_FOLDER, remove_empty_dirs

_FIT_NAME = re.compile(r"[0-9a-f]{32}\.fit")
# A process that has bid to save a fit, and is silent for this long, is taken for dead.
BID_PATIENCE_S = 60.0
_POLL_SECONDS = 0.1


def save_fit(output: Location, fingerprint: str, files: Mapping[str, bytes]) -> None:
    """Saves named files as one, so that a crash leaves all of them or none."""
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w") as archive:
        for name, data in files.items():
            # Names are users' text, which a zip entry's name would not keep exactly.
            archive.writestr(zipfile.ZipInfo(f"_{name.encode().hex()}"), data)
    fit_file(output, fingerprint).write(sealed(fingerprint, buffer.getbuffer()))


def load_fit(output: Location, fingerprint: str) -> dict[str, bytes] | None:
    """Returns the files saved under this fingerprint, or None if they are absent or damaged."""
    data = fit_file(output, fingerprint).read_if_present() or b""
    if (body := unsealed(fingerprint, data)) is None:
        return None
    with zipfile.ZipFile(io.BytesIO(body)) as archive:
        return {bytes.fromhex(name[1:]).decode(): archive.read(name) for name in archive.namelist()}


def save_first_fit(
    output: Location,
    fingerprint: str,
    files: Mapping[str, bytes],
    find: Callable[[], dict[str, bytes] | None],
) -> dict[str, bytes]:
    """Saves the files unless `find` has some, and returns those that every caller gets.

    No store need offer a lock. A caller leaves a bid and then lists the bids, so of two callers at
    least one sees the other. Only one that sees no other saves, and the lowest bid stays to do so.
    """
    file, first_seen = fit_file(output, fingerprint), dict[str, float]()

    def bids() -> list[str]:
        now = time.monotonic()
        names = [each.uri.rpartition("/")[2] for each in file.parent.list()]
        names = [name for name in names if name.startswith(f".{file.name}.")]
        return [name for name in names if now - first_seen.setdefault(name, now) < BID_PATIENCE_S]

    while (found := find()) is None:
        if bids():
            time.sleep(_POLL_SECONDS)
            continue
        # `prune` removes what has this kind of name, once it is old.
        bid = file.parent / partial_path(file.name)
        bid.write(b"")
        try:
            while (others := set(bids()) - {bid.name}) and bid.name < min(others):
                time.sleep(_POLL_SECONDS)
            if not others and find() is None:
                save_fit(output, fingerprint, files)
        finally:
            bid.delete()
    return found


def drop_fit(output: Location, fingerprint: str) -> None:
    """Removes a saved fit, if there is one."""
    fit_file(output, fingerprint).delete()
    remove_empty_dirs(output)


def saved_fits(output: Location) -> list[FileEntry]:
    folder = output / FITS_FOLDER
    files = folder.list(follow_links=False)
    return [file for file in files if _FIT_NAME.fullmatch(folder.relative(file.uri))]


def fit_file(output: Location, fingerprint: str) -> Location:
    return output / FITS_FOLDER / f"{hashlib.sha256(fingerprint.encode()).hexdigest()[:32]}.fit"
