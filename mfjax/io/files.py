"""Reading text within a limit, and writing without losing what was there."""

import gzip
import re
import secrets
import shutil
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO, Any

from mfjax.errors import TooLargeError

MAX_CHARACTERS = 2**28


@contextmanager
def naming(path: Path) -> Iterator[None]:
    """Put the file's name before the message of an error in it."""
    try:
        yield
    except ValueError as error:
        kind = TooLargeError if isinstance(error, TooLargeError) else ValueError
        raise kind(f"{path}: {error}") from None


@contextmanager
def replacing(path: Path) -> Iterator[IO[bytes]]:
    """Write beside `path`, gzipped if it says so, and move into place only on success."""
    target = path.resolve()
    if path.exists() and not path.is_file():  # a pipe or a device must not be replaced
        with path.open("wb") as file:
            yield file
        return
    draft = target.with_name(f".{secrets.token_hex(8)}.part")
    try:
        with _opener(path)(draft, "xb") as file:
            if target.exists():
                shutil.copymode(target, draft)
            yield file
        draft.replace(target)
    except OSError as error:
        raise OSError(error.errno, error.strerror, str(path)) from None
    finally:
        draft.unlink(missing_ok=True)


def require_writable(path: Path) -> None:
    """Raise before long work, if its result could not be saved."""
    if path.is_dir():
        raise ValueError("it is a folder. Name a file.")
    if not path.resolve().parent.is_dir():
        raise ValueError("its folder does not exist. Create it, or choose another path.")


@contextmanager
def array_errors() -> Iterator[None]:
    try:
        yield
    except Exception as error:  # zipfile, zlib and NumPy's header parser each have several kinds
        raise ValueError(
            f"it cannot be read as arrays ({error}). It is cut off, damaged, or in another "
            "format: copy or save it again."
        ) from None


def read_text(path: Path) -> str:
    """Return the text of a model or its evidence, without the comments."""
    # A pattern that starts with one fixed character is searched for many times faster.
    text = re.sub(r"\n[ \t]*[cC](?:[ \t].*)?(?=\n)", "\n", "\n" + read_whole(path))
    return re.sub(r"#.*", "", text)


def read_whole(path: Path) -> str:
    try:
        with opened(path, "rt", encoding="utf-8-sig", errors="backslashreplace") as file:
            text = file.read(MAX_CHARACTERS + 1)
    except (gzip.BadGzipFile, EOFError, zlib.error) as error:
        raise ValueError(f"it cannot be unpacked ({error}). Fetch or compress it again.") from None
    if len(text) > MAX_CHARACTERS:
        raise TooLargeError(
            f"it holds over {MAX_CHARACTERS:,} characters, the limit for text. Make it smaller; "
            "a model or a table can also be saved as .npz or .npy."
        )
    text = text.rstrip("\0\x1a\n") + "\n"  # MMseqs2 and DOS end a file so
    if "\0" in text:
        raise ValueError(
            "it is not UTF-8 text, or is several files joined by NUL bytes. Save one as UTF-8, or "
            "name it .gz if it is gzipped."
        )
    return text


def opened(path: Path, mode: str, **text: str) -> IO:
    return _opener(path)(path, mode, **text)


def _opener(path: Path) -> Any:
    return gzip.open if path.suffix.lower() == ".gz" else open
