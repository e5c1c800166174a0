def assert_settled(admission, replicas=()):
    """Assert that admission holds nothing, on its own replicas and on the removed `replicas`."""
    assert (admission.waiting, admission.flex.held, admission._open_tickets) == (0, None, 0)
    for replica in [*replicas, *(candidate.replica for candidate in admission.candidates.values())]:
        assert (replica.in_flight, replica.streams, replica.answer_tokens, replica.peak_context) == (0, 0, 0, 0)
        assert (replica.prefilling, replica.batch.tickets, replica.progress._delayed | replica.unmetered) == (
            [],
            {},
            set(),
        )
        assert (replica.batch.streams, replica.batch.sentinels, replica.batch.context(1)) == (0, 0, 0)
