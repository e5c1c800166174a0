def assert_settled(admission, replicas=()):
    """Every ticket has ended, so nothing may still be held, also on `replicas` that have gone."""
    assert (admission.waiting, admission.flex.held, admission._open_tickets) == (0, None, 0)
    for replica in [*replicas, *(candidate.replica for candidate in admission.candidates.values())]:
        assert (replica.in_flight, replica.streams, replica.answer_tokens, replica.peak_context) == (0, 0, 0, 0)
        assert (replica.prefilling, replica.batch.tickets, replica.progress._delayed | replica.unmetered) == (
            [],
            {},
            set(),
        )
        assert (replica.batch.streams, replica.batch.sentinels, replica.batch.context(1)) == (0, 0, 0)
