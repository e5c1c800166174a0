"""Reads the multipart form of POST /v1/files, and writes its file to the disk as it arrives."""

import os
from collections.abc import AsyncIterator
from pathlib import Path
from typing import BinaryIO

from multipart import MultipartError, MultipartSegment, PushMultipartParser, parse_options_header

from router import errors
from router.batches.disk import Disk
from router.batches.objects import MAX_FILE_BYTES

MAX_FIELDS, MAX_FIELD_BYTES = 16, 1024
FORM_BYTES = 128 << 10  # the most that a form adds to its file
MAX_FORM_BYTES = MAX_FILE_BYTES + FORM_BYTES
MAX_NAME_LENGTH = 255
WRITE_BYTES = 1 << 20

_FORM = "Send multipart/form-data with one 'file' and 'purpose', as `curl -F purpose=batch -F file=@input.jsonl` does."


class Upload:
    def __init__(self, disk: Disk, path: Path) -> None:
        self.fields: dict[str, bytes] = {}
        self.filename: str | None = None
        self.size = 0
        self._disk = disk
        self._path = path
        self._name = ""  # of the part that is being read
        self._unwritten = bytearray()

    async def read(self, content_type: str, chunks: AsyncIterator[bytes]) -> None:
        kind, options = parse_options_header(content_type)
        if kind != "multipart/form-data":
            raise errors.invalid(_FORM, "file")
        disk, received, boundary = self._disk, 0, options.get("boundary", "")
        with await disk.call(self._create) as file:
            try:
                with PushMultipartParser(boundary, max_segment_count=MAX_FIELDS, header_charset="latin-1") as parser:
                    async for chunk in chunks:
                        for event in parser.parse(chunk) if chunk and not parser.closed else ():
                            self._take(event)
                        if (received := received + len(chunk)) > MAX_FORM_BYTES or self.size > MAX_FILE_BYTES:
                            raise too_large()
                        if len(self._unwritten) >= WRITE_BYTES:
                            await disk.call(self._write, file)
            except MultipartError as error:
                raise errors.invalid(f"The form cannot be read: {error}. {_FORM}", "file") from None
            await disk.call(self._write, file)
            await disk.call(os.fsync, file.fileno())
        if self.filename is None:
            raise errors.invalid(f"The form has no 'file'. {_FORM}", "file")

    def _take(self, event: MultipartSegment | bytes | None) -> None:
        if isinstance(event, MultipartSegment):
            self._name = event.name or ""
            if self._name == "file":
                if self.filename is not None:
                    raise errors.invalid(f"The form has two files. {_FORM}", "file")
                name = (event.filename or "upload.jsonl").encode("latin-1", "replace")  # the bytes that were sent
                self.filename = name.decode(errors="replace")[:MAX_NAME_LENGTH]
        elif event and self._name == "file":
            self._unwritten += event
            self.size += len(event)
        elif event:
            self.fields[self._name] = value = self.fields.get(self._name, b"") + event
            if len(value) > MAX_FIELD_BYTES:
                raise errors.invalid(f"The field {errors.quoted(self._name)} is over {MAX_FIELD_BYTES} bytes. {_FORM}")

    def _create(self) -> BinaryIO:
        self._path.touch(0o600)
        return self._path.open("wb")

    def _write(self, file: BinaryIO) -> None:
        self._disk.store.require_space()
        file.write(self._unwritten)
        file.flush()
        self._unwritten.clear()


def too_large() -> errors.ApiError:
    message = f"The file is over the limit of {MAX_FILE_BYTES >> 20} MiB. Split it into several batches."
    return errors.api_error(413, "request_too_large", message, param="file")
