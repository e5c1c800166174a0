"""An upgrade needs the next version to understand this one's handover, launch files and router messages.

upgrade_formats.txt lists their fields. To add new fields to the list: python -m tests.release.test_upgrade_formats
"""

from pathlib import Path

import msgspec
import pytest
from msgspec import inspect
from msgspec.structs import replace

from pool.control.upgrade.handover import VERSION, Handover, Release
from pool.errors import PoolError
from pool.node.engine_process import Launch, ProcessStatus
from router import messages, protocol

PINNED = Path(__file__).with_name("upgrade_formats.txt")
COMMANDS_AND_REPORTS = (
    protocol.AuthorityCommand,
    protocol.AuthorityReport,
    protocol.WorkerCommand,
    protocol.WorkerReport,
)


def parts(node, seen):
    """Yields every type that a type is made of."""
    if isinstance(node, tuple):
        yield from (part for each in node for part in parts(each, seen))
    elif isinstance(node, inspect.Type | inspect.Field) and id(node) not in seen:
        seen.add(id(node))
        yield node
        yield from parts(msgspec.structs.astuple(node), seen)


def formats():
    """Returns the fields of each record in order. A field without a default ends in "!"."""
    types = inspect.multi_type_info(
        [Handover, Launch, ProcessStatus, messages.ToAuthority, messages.ToWorker, *COMMANDS_AND_REPORTS]
    )
    return {
        f"{it.cls.__module__.partition('.')[0]}.{it.cls.__name__}": [
            f.encode_name + "!" * f.required for f in it.fields
        ]
        for it in parts(types, set())
        if hasattr(it, "fields")
    }


def test_a_record_only_gains_fields_at_its_end_and_with_defaults():
    heading, *lines = PINNED.read_text().splitlines()
    assert heading == f"handover {VERSION}, protocol {messages.PROTOCOL}"
    current = formats()
    for name, *pinned in map(str.split, lines):
        assert current[name][: len(pinned)] == pinned, name
        assert not any(field.endswith("!") for field in current[name][len(pinned) :]), name


@pytest.mark.parametrize(
    ("change", "named"),
    [({"ray": "9.9"}, "Ray 9.9"), ({"python": "4.0"}, "Python 4.0"), ({"formats": {"ledger.db": 9}}, "ledger.db")],
)
def test_another_ray_python_or_file_format_needs_a_restart(change, named):
    running = Release.installed()
    with pytest.raises(PoolError, match=f"{named}.*`pool down` and `pool up`"):
        replace(running, **change).require_fit_with(running, runs_ray=True)
    replace(running, ray="9.9").require_fit_with(running, runs_ray=False)


if __name__ == "__main__":
    lines = (" ".join([name, *fields]) for name, fields in sorted(formats().items()))
    PINNED.write_text("\n".join([f"handover {VERSION}, protocol {messages.PROTOCOL}", *lines, ""]))
