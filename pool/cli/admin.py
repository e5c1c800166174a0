"""`pool admin-token`, `pool audit`, `pool backup` and `pool restore`."""

from pathlib import Path

import msgspec

from pool.cli.common import refresh_pool, state_folder
from pool.cli.output import say, say_json, say_table
from pool.store import admin_token, audit, backup
from pool.store.audit import Actor


def show_token(rotate: bool, as_json: bool) -> None:
    (folder := state_folder()).require_own()
    token, is_new = admin_token.obtain(folder, Actor.of_command(), rotate)
    if as_json:
        return say_json({"token": token})
    say(token)
    if is_new:
        old = " Any earlier token is refused from now on." * rotate
        say(f"This token opens /admin/v1 on the ops port, and can change keys and GPUs.{old}", aside=True)


def show_audit(count: int, subject: str | None, as_json: bool) -> None:
    entries = audit.read(state_folder().audit, count, subject)
    if as_json:
        say_json({"entries": entries})
    elif entries:
        details = (msgspec.json.encode(it.details).decode() if it.details else "" for it in entries)
        rows = (
            (it.at, it.actor, it.via, it.action, it.subject, more) for it, more in zip(entries, details, strict=True)
        )
        say_table(("TIME", "WHO", "VIA", "CHANGE", "OF", ""), rows)
    else:
        say("No such change is recorded." if subject else "No change is recorded yet.")


def back_up(target: Path, as_json: bool) -> None:
    refresh_pool()
    parts, size = backup.create(state_folder(), target), target.stat().st_size
    if as_json:
        return say_json({"file": str(target), "bytes": size, "parts": parts})
    say(f"{target} has {', '.join(parts)} ({size / 1e6:,.1f} MB). Keep it private, and keep models.toml with it.")


def restore(source: Path, as_json: bool) -> None:
    manifest, aside = backup.restore(folder := state_folder(), source, Actor.of_command())
    if as_json:
        return say_json({"created_at": manifest.created_at, "replaced": aside and str(aside)})
    say(f"{folder.path} has the state of {manifest.created_at}. Keys and tokens revoked since then work again.")
    if aside:
        say(f"The state that it replaced is in {aside}.")
