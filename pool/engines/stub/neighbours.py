"""Makes the stub engines on one simulated GPU take turns, although each is a process of its own.

Each engine has a file in the GPU's folder, and sets the file's time to the moment until which it is busy. So an engine
that is killed stops slowing the others at once.
"""

import os
import time
from pathlib import Path

TURN_S = 0.01  # an engine looks at its neighbours again after this much work
LINGER_S = 0.002  # an engine counts as busy between two steps too


class Neighbours:
    def __init__(self, folder: Path) -> None:
        folder.mkdir(exist_ok=True)
        self._own = folder / str(os.getpid())
        self._own.touch()

    def take_turn(self, work_s: float) -> float:
        """Returns how long this much work takes beside the engines that are busy now."""
        now = time.time()
        others = (file for file in os.scandir(self._own.parent) if file.name != self._own.name)
        took_s = work_s * (1 + sum(file.stat().st_mtime > now for file in others))
        os.utime(self._own, (now, now + took_s + LINGER_S))
        return took_s
