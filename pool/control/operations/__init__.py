"""Operations: the changes to a running pool, each with an id, progress, a deadline and a rollback."""
