"""Downloads a model: python -m pool.node.weights.download REPOSITORY REVISION FILE...

This is a process because a thread cannot be stopped. The Hub's client restarts an interrupted file from its first byte,
so this module downloads weight files into the client's cache itself. The client then only links them.
"""

import hashlib
import re
import sys
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

from huggingface_hub import constants, get_hf_file_metadata, hf_hub_download, hf_hub_url
from huggingface_hub.file_download import http_get
from huggingface_hub.utils._fixes import WeakFileLock
from huggingface_hub.utils._headers import build_hf_headers

from pool.node.weights.hub import blobs_of, keep_quiet
from pool.sizing.model_files import weight_files

PARALLEL_FILES = 4


def main(repository: str, revision: str, *names: str) -> None:
    keep_quiet()
    weights = weight_files(names)
    with ThreadPoolExecutor(PARALLEL_FILES) as threads:
        list(threads.map(partial(hf_hub_download, repository, revision=revision), set(names) - set(weights)))
        list(threads.map(partial(_fetch_weights, repository, revision), weights))
        # The weights are linked last, so that an interrupted download does not look like a model with fewer files.
        list(threads.map(partial(hf_hub_download, repository, revision=revision), weights))


def _fetch_weights(repository: str, revision: str, name: str) -> None:
    file = get_hf_file_metadata(hf_hub_url(repository, name, revision=revision))
    # The Hub serves files over 50 GB only through the Xet protocol, so those are left to the Hub's client.
    if file.etag and file.etag.isalnum() and file.size and file.size <= constants.MAX_HTTP_DOWNLOAD_SIZE:
        blob = blobs_of(repository) / file.etag
        # This is the lock that the Hub's client uses, so a second downloader waits and then finds the file.
        lock = Path(constants.HF_HUB_CACHE, ".locks", blob.parent.parent.name, f"{file.etag}.lock")
        for folder in (blob.parent, lock.parent):
            folder.mkdir(parents=True, exist_ok=True)
        with WeakFileLock(lock):
            if not blob.exists():
                _resume(hf_hub_url(repository, name, revision=revision), blob, file.size)


def _resume(url: str, blob: Path, size: int) -> None:
    part = blob.with_suffix(".part")
    with part.open("ab") as file:
        if file.tell() < size:
            http_get(url, file, resume_size=file.tell(), headers=build_hf_headers(), expected_size=size)
    if not _is_intact(part, blob.name, size):
        part.unlink()
        raise OSError(f"{url} does not match its checksum, so it was deleted")
    part.replace(blob)


def _is_intact(part: Path, etag: str, size: int) -> bool:
    """Checks a download's size and checksum, since a power cut can corrupt it. A large file's etag is its SHA-256."""
    if part.stat().st_size != size:
        return False
    with part.open("rb") as file:
        return not re.fullmatch("[0-9a-f]{64}", etag) or hashlib.file_digest(file, "sha256").hexdigest() == etag


if __name__ == "__main__":
    main(*sys.argv[1:])
