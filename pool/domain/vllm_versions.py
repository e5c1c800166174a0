"""What each version of vLLM lacks, of the things that the pool uses. The facts were read in vLLM's wheels."""

import re
from collections.abc import Iterator

Release = tuple[int, ...]

OLDEST: Release = (0, 19, 1)
KV_TIERS_SINCE: Release = (0, 26)  # Earlier tiers do not take the names by which the pool finds their files.
SHARED_CACHE = (
    "all API keys share its prefix cache on /v1/messages, and one key could tell by timing what another has sent"
)

_ISOLATES_SINCE: Release = (0, 27)
_LOSSES: dict[Release, str] = {
    (0, 23): "/v1/messages refuses system messages among the others, which Claude Code sends",
    (0, 24): "/v1/messages does not count cached tokens, which are billed as new ones",
    (0, 25): "the TTFT of an unstreamed answer is an estimate",
    (0, 27): "a chat whose engine dies is continued from its text, and not exactly from its tokens",
}


def release_of(version: str) -> Release | None:
    """Returns a version's numbers, or None if it has none. A build from a clone without tags calls itself 0.1.dev."""
    found = re.match(r"(\d{1,4})\.(\d{1,4})\.(\d{1,4})", version)
    return tuple(map(int, found.groups())) if found else None


def name_of(release: Release) -> str:
    return ".".join(map(str, release))


def warnings_about(version: str, caches_prefixes: bool) -> Iterator[str]:
    """Yields what a model that generates does without on this version. The loss of isolation comes first."""
    release, cure = release_of(version), f"vLLM {name_of(_ISOLATES_SINCE)} or later"
    if caches_prefixes and release is None:
        yield f"its vLLM did not give a version; unless it is {cure}, {SHARED_CACHE}"
    elif caches_prefixes and release and release < _ISOLATES_SINCE:
        yield f"on vLLM {version}, {SHARED_CACHE}; use {cure}, or start it with --no-enable-prefix-caching"
    if losses := [loss for since, loss in _LOSSES.items() if release and release < since]:
        yield f"on vLLM {version}, {'; '.join(losses)}"
