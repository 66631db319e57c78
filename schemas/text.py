"""Decodes text files as editors and spreadsheets save them."""

import codecs
import re

from .errors import InputError, PackmixError

# UTF-32's little-endian mark starts with UTF-16's, so it comes first.
_MARKS = (
    (codecs.BOM_UTF32_LE, "utf-32"),
    (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
    (codecs.BOM_UTF8, "utf-8"),
)
_UNMARKED = {"x000": "utf-32-le", "000x": "utf-32-be", "x0x0": "utf-16-le", "0x0x": "utf-16-be"}
_BINARY_KINDS = {
    b"PK\x03\x04": "a spreadsheet workbook or zip archive",
    b"\xd0\xcf\x11\xe0": "an Excel workbook",
    b"\x1f\x8b": "gzip-compressed",
    b"PAR1": "a Parquet file",
}
# Any bytes decode as Windows-1252. These signs show that they were written as something else:
# whole words outside ASCII, UTF-8 sequences, or the bytes of Mac Roman's and DOS's accents.
_NOT_WESTERN = re.compile(
    rb"[\x80-\xff]{3}|[\xc2-\xdf][\x80-\x9f\xa1-\xbf]|[\x81-\x84\x86-\x90\x98\x9a-\x9f]"
    rb"|[A-Za-z][\x93-\x97\xa1-\xb3\xb5-\xbf][a-z]"
)


def decode_text(
    data: bytes, where: str, error: type[PackmixError] = InputError, first_line: int = 1
) -> str:
    """Returns the text with plain newlines and no byte-order mark.

    Reads UTF-8, UTF-16 and UTF-32, and Windows-1252 where the bytes look like Western text.
    """
    for magic, kind in _BINARY_KINDS.items():
        if data.startswith(magic):
            raise error(f"{where} is {kind}, not text; save it as plain UTF-8 text")
    encoding = _declared_encoding(data)
    try:
        text = data.decode(encoding or "utf-8")
    except UnicodeDecodeError as failure:
        if encoding or _NOT_WESTERN.search(data):
            line = (
                data[: failure.start].decode(encoding or "utf-8", "replace").count("\n")
                + first_line
            )
            raise error(
                f"{where}, line {line}: the text is not valid {(encoding or 'utf-8').upper()}, "
                "and its encoding cannot be told; save the file as UTF-8"
            ) from None
        text = data.decode("cp1252")
    if "\0" in text:
        raise error(f"{where} holds binary data, not text; save it as plain UTF-8 text")
    if "\r" in text:
        text = re.sub(r"\r\r?\n|\r", "\n", text)
    # Joining files leaves marks at the start of later lines, and DOS tools end with Ctrl-Z.
    return text.lstrip("\ufeff").replace("\n\ufeff", "\n").rstrip("\x1a")


def is_wide(data: bytes) -> bool:
    """Whether text that starts with `data` is UTF-16 or UTF-32."""
    return _declared_encoding(data) not in (None, "utf-8")


def _declared_encoding(data: bytes) -> str | None:
    for mark, encoding in _MARKS:
        if data.startswith(mark):
            return encoding
    # Without a mark, wide encodings show by the zero bytes of their first, ASCII, characters.
    zeros = "".join("x" if byte else "0" for byte in data[:4])
    return _UNMARKED.get(zeros)
