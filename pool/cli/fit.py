"""`pool fit`: shows whether a model fits a GPU, and how much KV cache is left."""

from dataclasses import replace
from pathlib import Path

import typer

from pool.cli.output import say, say_json, say_table
from pool.config import models_file
from pool.config.schema import Locations
from pool.errors import UsageError
from pool.planning.hosts import card_named
from pool.planning.subject import Finder, Origin, Subject
from pool.sizing.engine_memory import fit_of
from pool.sizing.fit import Fit, gigabytes
from pool.sizing.gpu_types import GpuType
from pool.sizing.shape import PRECISIONS

_KV_BYTES = {"fp32": 4, "bf16": 2, "fp16": 2, "fp8": 1}
_ORIGINS = {
    Origin.FILES: "from its config and the sizes of its files",
    Origin.CONFIG: "counted from its config",
    Origin.BUILT_IN: "from built-in figures",
    Origin.GUESS: "a guess from its name; give its Hub id or folder for a real figure",
}


def show_fit(
    locations: Locations, model: str, card: str, context: int | None, weights: str | None, kv: str | None, as_json: bool
) -> None:
    gpu_type = card_named(card, locations.sysfs)
    weight_bytes, kv_bytes = _choice("--weights", weights, PRECISIONS), _choice("--kv", kv, _KV_BYTES)
    subject = Finder(models_file.locate(locations), Path.cwd()).find(model)
    fit = fit_of(subject.shape, gpu_type.memory_bytes, subject.arguments())
    shape = fit.shape.with_weights(weight_bytes) if weight_bytes else fit.shape
    shape = replace(shape, kv_value_bytes=int(kv_bytes or shape.kv_value_bytes))
    fit = replace(fit, shape=shape, context_length=context or fit.context_length)
    notes = list(subject.notes)
    if fit.context > shape.max_context and subject.origin is not Origin.GUESS:
        notes.append(f"The model's own limit is {shape.max_context:,} tokens; vLLM needs RoPE scaling for more.")
    (_say_json if as_json else _say_text)(subject, gpu_type, fit, notes)
    raise typer.Exit(0 if fit.fits else 1)


def _choice(flag: str, given: str | None, choices: dict[str, float] | dict[str, int]) -> float | None:
    if given is not None and given.strip().lower() not in choices:
        raise UsageError(f"{flag} {given!r:.100} is not a precision. Use one of {', '.join(choices)}.")
    return None if given is None else choices[given.strip().lower()]


def _say_json(subject: Subject, gpu_type: GpuType, fit: Fit, notes: list[str]) -> None:
    say_json(
        {
            "model": subject.name,
            "origin": subject.origin,
            "card": gpu_type.name,
            "memory_bytes": gpu_type.memory_bytes,
            "fits": fit.fits,
            "weights_gb": round(fit.shape.weight_bytes / 1e9, 3),
            "kv_cache_gb": round(max(fit.cache_bytes, 0) / 1e9, 3),
            "kv_tokens": fit.kv_tokens,
            "context": fit.context,
            "session_gb": round(fit.shape.kv_bytes(fit.context) / 1e9, 3),
            "sessions": fit.sessions,
            "longest_context": fit.longest_context,
            "problem": None if fit.fits else fit.shortfall,
            "ways_out": [] if fit.fits else list(fit.ways_out()),
            "notes": notes,
        }
    )


def _say_text(subject: Subject, gpu_type: GpuType, fit: Fit, notes: list[str]) -> None:
    shape, verdict = fit.shape, "fits" if fit.fits else "does not fit"
    say(f"{subject.name} {verdict} one {gpu_type.name}.\n")
    kv_tokens = f"{fit.kv_tokens:,} tokens, " if fit.fits else ""
    say_table(
        ("Usable memory", gigabytes(max(fit.usable_bytes, 0)), f"of {gpu_type.memory_bytes / 2**30:.0f} GiB"),
        [
            ("Weights", gigabytes(shape.weight_bytes), _ORIGINS[subject.origin]),
            ("KV cache", gigabytes(max(fit.cache_bytes, 0)), f"{kv_tokens}{8 * shape.kv_value_bytes}-bit"),
            ("One session", gigabytes(shape.kv_bytes(fit.context)), f"at a context of {fit.context:,} tokens"),
            ("Sessions", f"{fit.sessions:,}", "at once, each with its context full"),
        ],
    )
    if not fit.fits:
        say("\n  ".join([f"\n{fit.shortfall}. Ways out:", *fit.ways_out()]))
    if notes:
        say("\n".join(["", *notes]))
