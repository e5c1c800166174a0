"""What follows from a request's record."""

from router.protocol import Record


def missed_targets(record: Record) -> list[str]:
    return [target for target, kept in (("ttft", record.in_time), ("pace", record.on_pace)) if kept is False]


def met_sla(record: Record) -> bool | None:
    """Returns None if no target applied to the request, as for flex or a refusal."""
    return None if record.in_time is None and record.on_pace is None else not missed_targets(record)
