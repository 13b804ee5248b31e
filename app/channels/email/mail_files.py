"""Read mails one at a time from files, directories, Maildirs, mbox files and streams."""

import codecs
import os
import re
from collections.abc import Iterator
from functools import partial
from itertools import chain
from pathlib import Path
from typing import BinaryIO

# A report comes before the returned message, so the start of a mail is all that is needed.
MAX_READ_BYTES = 2 * 1024 * 1024
_MBOX_SEPARATOR = re.compile(rb"From \S* .{0,60}\d:\d\d")


def iter_mail_files(path: Path) -> Iterator[Path]:
    """Yield the files under `path`, sorted by name. Skip hidden files, and all of a Maildir except `new` and `cur`."""
    if not path.is_dir():
        yield path
        return
    is_maildir = (path / "new").is_dir() and (path / "cur").is_dir()
    for name in ["cur", "new"] if is_maildir else sorted(os.listdir(path)):
        entry = path / name
        if not name.startswith(".") and (entry.is_file() or (entry.is_dir() and not entry.is_symlink())):
            yield from iter_mail_files(entry)


def split_mails(stream: BinaryIO) -> Iterator[bytes]:
    """Yield the stream's one mail, or each mail of an mbox. A large mail is truncated near MAX_READ_BYTES."""
    first_line = stream.readline(MAX_READ_BYTES).removeprefix(codecs.BOM_UTF8)
    is_mbox = bool(_MBOX_SEPARATOR.match(first_line))
    mail, follows_blank_line = bytearray(), False
    for line in chain([] if is_mbox else [first_line], iter(partial(stream.readline, MAX_READ_BYTES), b"")):
        if is_mbox and follows_blank_line and _MBOX_SEPARATOR.match(line):
            yield bytes(mail)
            mail.clear()
        elif len(mail) < MAX_READ_BYTES and (mail or line.strip()):
            mail += line
        follows_blank_line = line.isspace()
    yield bytes(mail)
