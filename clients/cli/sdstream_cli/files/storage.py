"""Makes a file, an archive or a pipe into UTF-8 bytes that can be read more than once."""

import io
import lzma
import re
import shutil
import sys
import zipfile
import zlib
from pathlib import Path
from typing import Any, BinaryIO

import pyarrow as pa

from sdstream.errors import InputError

ARROW_CODECS = {rb"\x1f\x8b": "gzip", rb"BZh\d1AY": "bz2", rb"\x28\xb5\x2f\xfd": "zstd"}
OLD_EXCEL = b"\xd0\xcf\x11\xe0"
WORKBOOK_PARTS = {"xl/workbook.xml", "xl/workbook.bin", "content.xml"}


class Storage:
    """The bytes of one input. What Arrow cannot open directly is first copied to `scratch`."""

    def __init__(self, path: str, encoding: str | None, scratch: Path) -> None:
        self.scratch = scratch
        self.path = Path(path)
        if path == "-":
            self._copy(sys.stdin.buffer, "piped")
        elif not self.path.is_file():
            with self.path.open("rb") as pipe:
                self._copy(pipe, "piped")
        if self._starts_with(b"\xfd7zXZ"):
            with lzma.open(self.path) as stream:
                self._copy(stream, "unpacked")
        if self._starts_with(b"PK\x03\x04") and not self._is_workbook():
            self._unzip()
        self.is_workbook = self._is_workbook()
        self.is_parquet = self._starts_with(rb"PAR1[^\s!-~]")  # not a column called PAR1
        if encoding and not (self.is_parquet or self.is_workbook):
            with pa.transcoding_input_stream(self.open(), encoding, "utf-8") as stream:
                self._copy(stream, "decoded")

    def open(self) -> Any:
        codec = next((c for magic, c in ARROW_CODECS.items() if self._starts_with(magic)), None)
        return pa.input_stream(pa.OSFile(bytes(self.path)), compression=codec)

    def text(self) -> io.TextIOWrapper:
        """The text, in which bytes that are not UTF-8 are lone surrogates."""
        return io.TextIOWrapper(self.open(), "utf-8-sig", "surrogateescape", newline="")

    def _starts_with(self, magic: bytes) -> bool:
        with self.path.open("rb") as file:
            return bool(re.match(magic, file.read(8)))

    def _is_workbook(self) -> bool:
        if not self._starts_with(b"PK\x03\x04"):
            return self._starts_with(OLD_EXCEL)
        with zipfile.ZipFile(self.path) as archive:
            return not WORKBOOK_PARTS.isdisjoint(archive.namelist())

    def _copy(self, stream: BinaryIO | Any, name: str) -> None:
        with (self.scratch / name).open("wb") as copy:
            shutil.copyfileobj(stream, copy)
        self.path = self.scratch / name

    def _unzip(self) -> None:
        with zipfile.ZipFile(self.path) as archive:
            names = [n for n in archive.namelist() if not n.endswith("/") and "__MACOSX" not in n]
            if len(names) != 1:
                raise InputError(f"is an archive of {len(names)} files; unpack it, and name one")
            try:
                with archive.open(names[0]) as stream:
                    self._copy(stream, "unzipped")
            except (RuntimeError, zlib.error) as error:  # a password, another method, or damage
                raise InputError(f"cannot be unpacked: {error}") from error
