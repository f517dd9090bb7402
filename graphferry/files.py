"""Writing files so that a failure leaves the destination as it was."""

from __future__ import annotations

import os
import shutil
import stat
import sys
import tempfile
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path

from graphferry.errors import GraphFerryError


@contextmanager
def writing(destination: Path) -> Iterator[None]:
    """Turn a failure of the file system in the block into a refusal."""
    try:
        yield
    except OSError as error:
        raise GraphFerryError(f"cannot write {destination}: {error.strerror or error}") from error


@contextmanager
def staged(
    destination: Path, is_part: Callable[[Path, Path], bool] = lambda old, beside: False
) -> Iterator[Path]:
    """Yield a temporary path that is renamed to `destination` if the block succeeds.

    It may be made a file or a folder. A symbolic link stays, and its target is written. Whatever is
    replaced passes on its permissions.

    Anything written beside the temporary path moves too, and first. The user did not name such a
    file, so it replaces another only if `is_part(old, beside)`: if that belongs to the old file.
    """
    with writing(destination):
        with suppress(FileNotFoundError):
            if not (stat.S_ISREG(mode := destination.stat().st_mode) or stat.S_ISDIR(mode)):
                raise OSError("it is a pipe or a device, not a regular file")
        place = destination.resolve()
        folder = Path(tempfile.mkdtemp(prefix=".graphferry-", dir=place.parent))
        # A link's name, and not its target's, says which format is meant.
        written = folder / (destination.name if destination.is_symlink() else place.name)
        try:
            yield written
            moves = {new: place.with_name(new.name) for new in set(folder.iterdir()) - {written}}
            for beside in moves.values():
                if os.path.lexists(beside) and (beside.is_symlink() or not is_part(place, beside)):
                    raise OSError(
                        f"it would replace {beside}, which does not belong to it alone; "
                        "move that file, or choose another name"
                    )
            moves[written] = place
            for new, old in moves.items():
                _inherit_permissions(new, old if old.exists() else place)
            _publish(moves, Path(tempfile.mkdtemp(dir=folder)))
        except GraphFerryError as error:
            # The temporary name means nothing to the user.
            error.args = (str(error).replace(str(written), str(destination)),)
            raise
        finally:
            shutil.rmtree(folder, ignore_errors=True)


def _inherit_permissions(new: Path, old: Path) -> None:
    """Give `new`, and the files in it, the mode, group and owner of their namesakes in `old`."""
    if not old.exists() or new.is_dir() != old.is_dir():
        return
    for item in list(new.iterdir()) if new.is_dir() else ():
        _inherit_permissions(item, old / item.name)
    status = old.stat()
    # Windows has no owners, only root may give a file away, and some file systems have no modes.
    if sys.platform != "win32":
        with suppress(OSError):
            os.chown(new, -1, status.st_gid)
            os.chown(new, status.st_uid, -1)
    with suppress(OSError):
        # A folder has to stay open to its owner, or it could be neither moved nor cleared up.
        new.chmod(stat.S_IMODE(status.st_mode) | (stat.S_IRWXU if new.is_dir() else 0))


def _publish(moves: Mapping[Path, Path], aside: Path) -> None:
    """Make all of `moves`, or none. What they replace waits in `aside` till then."""
    *_, last = moves
    last.lstat()  # If the block wrote nothing, fail before anything has moved.
    try:
        for item, place in moves.items():
            # The last rename settles it, and needs no way back; but none can replace a folder.
            if place.is_dir() if item.is_dir() else place.is_file() and item != last:
                place.rename(aside / item.name)
            item.replace(place)
    finally:
        if last.exists():
            for item, place in moves.items():
                if not item.exists():
                    place.rename(item)
                if os.path.lexists(aside / item.name):
                    (aside / item.name).rename(place)
