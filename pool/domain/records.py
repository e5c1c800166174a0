"""What follows from a request's record."""

from router.protocol import Record


def missed_targets(record: Record) -> list[str]:
    return [target for target, kept in (("ttft", record.in_time), ("pace", record.on_pace)) if kept is False]
