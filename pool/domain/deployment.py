"""What the reconciler sees of a launched engine: its process, how the process ended, and its health."""

from dataclasses import dataclass
from enum import Enum, auto

from router.protocol import Software


@dataclass(frozen=True)
class Instance:
    """One run of an engine. Each restart of the engine's process makes a new instance."""

    id: str
    address: str  # A URL, or the path of a Unix socket.
    replica_pid: int | None = None
    engine_pid: int | None = None


@dataclass(frozen=True)
class Exit:
    was_killed: bool  # The engine got SIGKILL, or lost its Serve replica. Neither is a sign of a fault in the engine.
    error_lines: str = ""
    is_doubtful: bool = False  # Its answers differed from another replica's, and nothing shows which of them is right.
    is_final: bool = False  # The whole deployment has ended, so Ray Serve will not restart the engine.

    def __str__(self) -> str:
        return "its engine was killed" if self.was_killed else f"its engine crashed ({self.error_lines or 'no error'})"


@dataclass
class Deployment:
    """One launch of an engine. The launcher keeps these fields up to date, so reading them never blocks.

    Ray Serve restarts an engine that exits, so one deployment can have several instances in turn. This base class
    stands for an engine at a URL, which the pool can neither start nor kill.
    """

    instance: Instance | None = None
    exit: Exit | None = None  # How the last instance ended. The reconciler clears this once it has acted on it.
    stage: str = "loading"
    has_read_weights: bool = False
    is_frozen: bool = False  # The process is suspended, as by SIGSTOP.
    is_gone: bool = False  # The deployment was stopped, and its GPUs are free again.
    kv_name: str = ""  # The name of the files that its KV tiers keep on the host.
    # The reconciler sets these two, so that the log and the engine's child processes are read only when it matters.
    is_loading: bool = True
    is_stalled: bool = False
    stopped_for: str = ""  # The fault for which the reconciler stops the engine. It goes into the engine's log.

    def kill(self) -> None:
        """Ends the current instance at once."""

    def stop(self) -> None:
        self.instance, self.is_gone = None, True


class Health(Enum):
    LOADING = auto()  # The engine has not answered yet. Loading has no time limit.
    READY = auto()
    UNRESPONSIVE = auto()  # The engine gets no new requests.
    HUNG = auto()  # The engine's running requests are ended too.


@dataclass(frozen=True)
class Served:
    """What an engine reports about the model that it serves."""

    name: str
    context_length: int | None = None
    kv_tokens: int | None = None
    software: Software = Software.UNKNOWN
    continues_chats: bool = True  # False if its software could continue a final assistant message, but is set not to.
    vllm_version: str = ""


@dataclass
class HealthReport:
    served: Served
    health: Health = Health.LOADING
    problem: str = ""  # Why the last check got no answer.
    is_reachable: bool = True  # It takes connections, even if its health check fails.
    bad_answer: str = ""  # What was wrong with its answer to a test request.
    stalled: bool = False  # Requests are waiting and the engine's counters stand still, perhaps only for a long step.
