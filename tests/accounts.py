def assert_settled(admission, replicas=()):
    """Assert that admission holds nothing, on its own replicas and on the removed `replicas`."""
    assert (admission.waiting, admission.dispatcher.flex.claimed, admission._open_tickets) == (0, None, 0)
    assert not admission.dispatcher.batches.waiting
    for replica in [*replicas, *admission.fleet.replicas]:
        assert not (replica.progress.is_slicing or replica.adapters._running)
        lines = replica.lines
        assert not (lines.tickets or lines.streams or lines.peak_context or lines.adapters or replica.live)
        assert all(outlook.paused_at is not None for outlook in replica.holds.outlooks.values())
        assert (replica.in_flight, replica.streams, replica.answer_tokens, replica.peak_context) == (0, 0, 0, 0)
        assert (replica.prefilling, replica.decoding.flights, replica.progress._delayed | replica.unmetered) == (
            [],
            {},
            set(),
        )
        assert (replica.decoding.streams, replica.decoding.sentinels, replica.decoding.context(1)) == (0, 0, 0)
