"""Makes and describes changes to the keys. `pool keys` and the admin API both work through this class."""

import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from msgspec.structs import replace

from pool.errors import UsageError
from pool.store import audit, keys, versioned
from pool.store.audit import Actor
from pool.store.folder import StateFolder, exclusively
from pool.store.key_terms import MAX_USD, Rotation, Terms, TopUp
from pool.store.keys import Account, Key, Keys
from pool.store.spending import Sums
from router.tenants.terms import describe_spending, describe_terms
from router.units import nano_of, utc

Json = dict[str, Any]


class KeyEditor:
    def __init__(self, folder: StateFolder, actor: Actor, sums: Callable[[], Sums | None]) -> None:
        """`sums` gives None if the spending cannot be read. A leaked key can still be revoked then."""
        self._folder = folder
        self._actor = actor
        self._sums = sums

    def all(self) -> list[Json]:
        stored = keys.load(self._folder.keys)
        return self._describe(stored, stored.keys)

    def show(self, name: str) -> Json:
        stored = keys.load(self._folder.keys)
        return self._describe(stored, [stored.find(name, or_revoked=True)])[0]

    def create(self, name: str, terms: Terms) -> Json:
        with self._editing() as stored:
            key, secret = stored.create(name, time.time())
            self._apply(terms, stored, key)
            return self._commit(stored, key, "key.create", terms.given()) | {"key": secret}

    def change(self, name: str, terms: Terms) -> Json:
        with self._editing() as stored:
            self._apply(terms, stored, key := stored.find(name))
            return self._commit(stored, key, "key.set", terms.given())

    def rotate(self, name: str, rotation: Rotation) -> Json:
        with self._editing() as stored:
            secret = (key := stored.find(name)).rotate(rotation.overlap, time.time())
            return self._commit(stored, key, "key.rotate", {"overlap_s": rotation.overlap}) | {"key": secret}

    def add_credit(self, name: str, top_up: TopUp) -> Json:
        with self._editing() as stored:
            key, account = stored.find(name), stored.accounts.setdefault(name, Account())
            if top_up.id in account.top_up_ids:
                return self._describe(stored, [key])[0] | {"added_usd": 0}
            limit_nano = self._spent_ever(name) if account.limit_nano is None else account.limit_nano
            account.limit_nano = limit_nano + nano_of(top_up.usd)
            if account.limit_nano > nano_of(2 * MAX_USD):
                raise UsageError(f"All the credit of one key may add up to ${2 * MAX_USD:,}. Check the amount.")
            account.top_up_ids = [*account.top_up_ids, *filter(None, [top_up.id])][-keys.MAX_TOP_UP_IDS :]
            return self._commit(stored, key, "key.credit", top_up.model_dump()) | {"added_usd": top_up.usd}

    def revoke(self, name: str) -> Json:
        with self._editing() as stored:
            (key := stored.find(name)).revoked_at = time.time()
            return self._commit(stored, key, "key.revoke", {})

    @contextmanager
    def _editing(self) -> Iterator[Keys]:
        self._folder.require_own()
        with exclusively(self._folder.keys_lock):
            yield keys.load(self._folder.keys)

    def _apply(self, terms: Terms, stored: Keys, key: Key) -> None:
        key.spec, name = replace(key.spec, **terms.for_spec()), key.spec.name
        if "credit_usd" in terms.model_fields_set:
            balance = terms.credit_usd
            limit_nano = None if balance is None else self._spent_ever(name) + nano_of(balance)
            stored.accounts.setdefault(name, Account()).limit_nano = limit_nano

    def _spent_ever(self, name: str) -> int:
        if (sums := self._sums()) is None:
            raise versioned.DamagedError(
                "A balance cannot be set while the keys' spending is unreadable. See `pool usage`."
            )
        return sums.ever[name]

    def _commit(self, stored: Keys, key: Key, action: str, details: Json) -> Json:
        """The record comes first, so that not even a crash leaves a change without one."""
        audit.record(self._folder.audit, self._actor, action, key.spec.name, **details)
        try:
            keys.save(self._folder.keys, stored)
        except versioned.SaveError as error:
            audit.record(self._folder.audit, self._actor, f"{action}.failed", key.spec.name, error=str(error))
            raise
        return self._describe(stored, [key])[0]

    def _describe(self, stored: Keys, chosen: list[Key]) -> list[Json]:
        sums, limits, now = self._sums(), stored.credit_limits, time.time()

        def describe(key: Key) -> Json:
            spec = key.spec
            overlap_ends_at = max(secret.expires_at or 0 for secret in spec.secrets)
            return {
                "name": spec.name,
                "state": "revoked" if key.revoked_at else "expired" if spec.has_expired(now) else "live",
                "ends_with": key.ends_with,
                **describe_terms(spec),
                "weight": spec.weight,
                "created_at": utc(key.created_at),
                "overlap_ends_at": utc(overlap_ends_at) if overlap_ends_at > now and not key.revoked_at else None,
                **(describe_spending(sums.of(spec.name, limits.get(spec.name))) if sums else {}),
            }

        return list(map(describe, chosen))
