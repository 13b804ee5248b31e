"""Reads and writes the files of keys, checkpoints and proofs."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from tempfile import NamedTemporaryFile
from typing import IO

from sendbook.ledger.domain.errors import InvalidInput

PathLike = str | os.PathLike[str]


@contextmanager
def prefix_errors_with_path(path: PathLike) -> Iterator[None]:
    """Convert I/O, decoding and validation errors into a one-line InvalidInput that starts with `path`."""
    try:
        yield
    except OSError as error:
        raise InvalidInput(f"{os.fspath(path)}: {error.strerror}.") from None
    except UnicodeDecodeError:
        raise InvalidInput(f"{os.fspath(path)}: it is damaged, or is not UTF-8 text.") from None
    except InvalidInput as error:
        raise InvalidInput(f"{os.fspath(path)}: {error}") from None


def read_text(path: PathLike, max_mib: int = 1) -> str:
    """Return the file's text, up to `max_mib`. Line endings are not translated, because a signature covers them."""
    with open(path, "rb") as file:
        raw = file.read((max_mib << 20) + 1)
    if len(raw) > max_mib << 20:
        raise InvalidInput(f"it is over the limit of {max_mib} MiB.")
    return raw.decode("utf-8-sig")


@contextmanager
def write_atomically(path: Path) -> Iterator[IO[str]]:
    """Yield a file with mode 0600 that atomically replaces `path` on success. A device or pipe is written directly."""
    if path.exists() and not path.is_file():
        with path.open("w", encoding="utf-8", newline="") as device:
            yield device
        return
    path = path.resolve()
    with NamedTemporaryFile("w", encoding="utf-8", newline="", dir=path.parent, prefix=".", delete=False) as file:
        try:
            yield file
            file.flush()
            os.fsync(file.fileno())
            file.close()
            os.replace(file.name, path)
        except BaseException:
            os.unlink(file.name)
            raise
