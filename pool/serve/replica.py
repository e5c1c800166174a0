from pathlib import Path

from pool.node.engine_process import EngineProcess, ReplicaFiles


class Replica:
    """Returns as soon as its engine is started: Serve gives up on a constructor, but never on a health check."""

    def __init__(self, run: str, berth: str) -> None:
        self._engine = EngineProcess(ReplicaFiles(Path(run), berth))

    def check_health(self) -> None:
        if not self._engine.is_running():
            raise RuntimeError("the engine has exited")

    def __del__(self) -> None:
        self._engine.stop()
