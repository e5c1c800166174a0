"""What a pool's tiers leave on the host: files in shared memory, and folders on disk. All of this blocks.

Each launch of an engine has a name that starts with its pool's mark. The pool touches only what bears that mark, and
follows no link inside a folder.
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
        self._mark = f"gpu-pool-{hashlib.sha256(os.fsencode(state.path.resolve())).hexdigest()[:12]}-"
        self._links = state.path / "kv-tiers"  # they lead to a killed pool's folders, whatever models.toml says by then

    def new_name(self) -> str:
        return self._mark + secrets.token_hex(6)

    def in_memory(self) -> dict[str, Path]:
        paths = SHARED_MEMORY.glob(f"{_MEMORY_PREFIX}{self._mark}*{_MEMORY_SUFFIX}")
        return {path.name.removeprefix(_MEMORY_PREFIX).removesuffix(_MEMORY_SUFFIX): path for path in paths}

    def folders(self) -> dict[str, Path]:
        folders = {}
        for link in self._links.glob(f"{self._mark}*"):
            with suppress(OSError):  # it is no link, or was removed just now
                if (folder := link.readlink()).name == link.name and not folder.is_symlink():
                    folders[link.name] = folder
        return folders

    def make(self, folder: Path) -> None:
        """Private, because a KV cache gives its prompts away."""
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
        if folder.parent.exists():  # or its disk may only be unmounted
            (self._links / folder.name).unlink(missing_ok=True)


def chunks(folder: Path | str) -> Iterator[Chunk]:
    """vLLM gives a file its .bin name only once it is whole."""
    with suppress(FileNotFoundError), os.scandir(folder) as entries:
        for entry in entries:
            if entry.is_dir(follow_symlinks=False):
                yield from chunks(entry.path)
            elif entry.name.endswith(".bin") and entry.is_file(follow_symlinks=False):
                with suppress(FileNotFoundError):
                    stat = entry.stat(follow_symlinks=False)
                    if stat.st_atime_ns > stat.st_mtime_ns:  # relatime notes only the first read after a change
                        os.utime(entry.path, ns=(stat.st_atime_ns, stat.st_atime_ns))
                    yield Chunk(max(stat.st_atime_ns, stat.st_mtime_ns), stat.st_size, entry.path)


def trim(folder: Path, most_bytes: float, shed_bytes: float = 0) -> None:
    """Evicts the least recently used, down to `most_bytes` and by at least `shed_bytes`.

    A file that vLLM has opened stays readable, and one that it no longer finds is a miss.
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
            with suppress(OSError):  # nearly every file has a folder to itself, and they would pile up
                path.parent.rmdir()
