"""Manages the files of KV cache offload tiers, in shared memory and on disk. All functions here block.

Each engine launch gets a name that starts with a prefix unique to its pool. The pool touches only files with that
prefix, and never follows a symlink inside a folder.
"""

import hashlib
import os
import secrets
import shutil
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from pool.store.folder import StateFolder

SHARED_MEMORY = Path("/dev/shm")
_MEMORY_PREFIX, _MEMORY_SUFFIX = "vllm_offload_", ".mmap"


class Chunk(NamedTuple):
    used_ns: int
    size: int
    path: str


class KvFiles:
    def __init__(self, state: StateFolder) -> None:
        self._prefix = f"gpu-pool-{hashlib.sha256(os.fsencode(state.path.resolve())).hexdigest()[:12]}-"
        self._links = state.path / "kv-tiers"  # symlinks that find a killed pool's folders even if disk_path changes

    def new_name(self) -> str:
        return self._prefix + secrets.token_hex(6)

    def in_memory(self) -> dict[str, Path]:
        paths = SHARED_MEMORY.glob(f"{_MEMORY_PREFIX}{self._prefix}*{_MEMORY_SUFFIX}")
        return {path.name.removeprefix(_MEMORY_PREFIX).removesuffix(_MEMORY_SUFFIX): path for path in paths}

    def folders(self) -> dict[str, Path]:
        folders = {}
        for link in self._links.glob(f"{self._prefix}*"):
            with suppress(OSError):  # the entry is not a symlink, or was just removed
                if (folder := link.readlink()).name == link.name and not folder.is_symlink():
                    folders[link.name] = folder
        return folders

    def make(self, folder: Path) -> None:
        """Creates a disk tier's folder. Only the owner may read it, because a KV cache reveals its prompts."""
        if folder.is_symlink():
            raise OSError("it is a link")
        self._links.mkdir(0o700, exist_ok=True)
        folder.mkdir(0o700, parents=True, exist_ok=True)
        folder.chmod(0o700)
        with suppress(FileExistsError):
            (self._links / folder.name).symlink_to(folder)

    def remove(self, folder: Path) -> None:
        with suppress(FileNotFoundError):
            shutil.rmtree(folder)
        if folder.parent.exists():  # otherwise the disk may just be unmounted, so the link is kept
            (self._links / folder.name).unlink(missing_ok=True)


def chunks(folder: Path | str) -> Iterator[Chunk]:
    """Yields the complete chunk files under a folder. vLLM gives a file its .bin suffix only once it is complete."""
    with suppress(FileNotFoundError), os.scandir(folder) as entries:
        for entry in entries:
            if entry.is_dir(follow_symlinks=False):
                yield from chunks(entry.path)
            elif entry.name.endswith(".bin") and entry.is_file(follow_symlinks=False):
                with suppress(FileNotFoundError):
                    stat = entry.stat(follow_symlinks=False)
                    if stat.st_atime_ns > stat.st_mtime_ns:  # relatime records only the first read after a change
                        os.utime(entry.path, ns=(stat.st_atime_ns, stat.st_atime_ns))
                    yield Chunk(max(stat.st_atime_ns, stat.st_mtime_ns), stat.st_size, entry.path)


def trim(folder: Path, most_bytes: float, shed_bytes: float = 0) -> None:
    """Deletes the least recently used chunks until at most `most_bytes` remain and at least `shed_bytes` are freed.

    This is safe while vLLM runs: a file that it has open stays readable, and a deleted file is a cache miss.
    """
    held = sorted(chunks(folder))
    excess = max(sum(chunk.size for chunk in held) - most_bytes, shed_bytes)
    for chunk in held:
        if excess <= 0:
            break
        excess -= chunk.size
        path = Path(chunk.path)
        path.unlink(missing_ok=True)
        if path.parent != folder:
            with suppress(OSError):  # most files have their own folder, and empty folders would pile up
                path.parent.rmdir()
