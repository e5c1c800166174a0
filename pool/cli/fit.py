"""`pool fit`: shows whether a model fits its GPUs, and how much KV cache is left."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path

import typer

from pool.cli.output import say, say_json, say_table
from pool.config import models_file
from pool.config.locations import Locations
from pool.config.vllm_flags import MAX_GPUS_PER_REPLICA
from pool.errors import UsageError
from pool.planning.hosts import card_named
from pool.planning.subject import Finder, Origin, Subject
from pool.sizing.engine_memory import fit_of
from pool.sizing.fit import Fit, gigabytes, one_of
from pool.sizing.gpu_types import GpuType
from pool.sizing.shape import PRECISIONS

_SMALL_SHARE = 0.5  # a model that needs more leaves little for a neighbour
_KV_BYTES = {"fp32": 4, "bf16": 2, "fp16": 2, "fp8": 1}
_ORIGINS = {
    Origin.FILES: "from its config and the sizes of its files",
    Origin.CONFIG: "counted from its config",
    Origin.BUILT_IN: "from built-in figures",
    Origin.GUESS: "a guess from its name; give its Hub id or folder for a real figure",
}


@dataclass(frozen=True)
class Choices:
    """What the command line changes in the model's entry. None leaves a setting as it is."""

    context: int | None
    weights: str | None
    kv: str | None
    gpus: int | None
    share: float | None

    def __post_init__(self) -> None:
        if self.gpus is not None and not 1 <= self.gpus <= MAX_GPUS_PER_REPLICA:
            raise UsageError(f"--gpus takes a number from 1 to {MAX_GPUS_PER_REPLICA}.")
        if self.share is not None and not 0.01 <= self.share <= 1:
            raise UsageError("--share takes a number from 0.01 to 1, such as 0.25 for a quarter of a GPU.")
        if (self.gpus or 1) > 1 and (self.share or 1) < 1:
            raise UsageError("A replica on several GPUs cannot share them. Give either --gpus or --share.")


def show_fit(locations: Locations, model: str, card: str, choices: Choices, as_json: bool) -> None:
    gpu_type = card_named(card, locations.sysfs)
    weight_bytes, kv_bytes = _choice("--weights", choices.weights, PRECISIONS), _choice("--kv", choices.kv, _KV_BYTES)
    subject = Finder(models_file.locate(locations), Path.cwd()).find(model)
    share = choices.share or (1 if (choices.gpus or 1) > 1 else subject.entry.gpu_share)
    fit = fit_of(subject.shape, gpu_type.memory_bytes, subject.changed(gpu_share=share).arguments(gpu_type), share)
    shape = fit.shape.with_weights(weight_bytes) if weight_bytes else fit.shape
    shape = shape.with_kv_bytes(int(kv_bytes)) if kv_bytes else shape
    gpus = choices.gpus or (1 if share < 1 else fit.gpus)
    fit = replace(fit, shape=shape, context_length=choices.context or fit.context_length, gpus=gpus)
    notes = list(subject.notes)
    if shape.unknown_layout:
        notes.append(f"Its cache layout is unknown, because {shape.unknown_layout}. Only its weights were checked.")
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
            "parameters": round(fit.shape.parameters),
            "active_parameters": round(fit.shape.parameters * fit.shape.active_share),
            "kv_bytes_per_token": None if fit.shape.unknown_layout else fit.shape.kv_bytes_per_token,
            "kv_cache_gb": round(max(fit.cache_bytes, 0) / 1e9, 3),
            "kv_tokens": fit.kv_tokens,
            "context": fit.context,
            "session_gb": round(fit.part.session_bytes(fit.context) / 1e9, 3),
            "sessions": fit.sessions,
            "longest_context": fit.longest_context,
            "gpus": fit.gpus,
            "gpus_needed": fit.gpus_needed,
            "gpus_allowed": fit.gpus_allowed,
            "share": fit.share,
            "share_needed": _share_needed(fit),
            "adapters_gb": round(fit.adapter_bytes / 1e9, 3),
            "max_streams": fit.max_streams,
            "cache_known": not fit.shape.unknown_layout,
            "problem": None if fit.fits else fit.shortfall,
            "ways_out": [] if fit.fits else list(fit.ways_out()),
            "notes": notes,
        }
    )


def _say_text(subject: Subject, gpu_type: GpuType, fit: Fit, notes: list[str]) -> None:
    place = f"{fit.gpus} {gpu_type.name}s" if fit.gpus > 1 else f"one {gpu_type.name}"
    place = f"{fit.share:g} of {place}" if fit.share < 1 else place
    say(f"{subject.name} {'fits' if fit.fits else 'does not fit'} {place}.\n")
    if not fit.shape.split_problem(fit.gpus):
        memory = f"of {gpu_type.memory_bytes / 2**30:.0f} GiB{'; sizes are for each GPU' if fit.gpus > 1 else ''}"
        weights = ("Weights", gigabytes(fit.part.weight_bytes), _ORIGINS[subject.origin])
        say_table(("Usable memory", gigabytes(max(fit.usable_bytes, 0)), memory), [weights, *_cache_rows(fit)])
        say("")
    if fit.shape.active_share < 1:
        billions = fit.shape.parameters / 1e9
        say(f"Each token uses {billions * fit.shape.active_share:,.1f} of its {billions:,.1f} billion parameters.")
    say(_needs(fit))
    if not fit.fits:
        say("\n  ".join([f"\n{fit.shortfall[0].upper()}{fit.shortfall[1:]}. Ways out:", *fit.ways_out()]))
    if notes:
        say("\n".join(["", *notes]))


def _cache_rows(fit: Fit) -> Iterator[tuple[str, str, str]]:
    part, cache = fit.part, gigabytes(max(fit.cache_bytes, 0))
    if fit.adapter_bytes:
        yield "LoRA slots", gigabytes(fit.adapter_bytes), "reserved at the start, whether or not adapters fill them"
    if not part.has_cache:
        yield "KV cache", "none", "an encoder keeps nothing between requests"
    elif part.unknown_layout:
        yield "KV cache", cache, "for an unknown number of tokens"
    else:
        kv_tokens = f"{fit.kv_tokens:,} tokens, " if fit.fits else ""
        state = f", with {gigabytes(part.session_bytes(0))} of state" if part.state_bytes else ""
        yield "KV cache", cache, f"{kv_tokens}{8 * part.kv_value_bytes}-bit"
        yield (
            "One session",
            gigabytes(part.session_bytes(fit.context)),
            f"at a context of {fit.context:,} tokens{state}",
        )
        yield "Sessions", f"{fit.sessions:,}", "at once, each with its context full"
        if fit.fits and fit.max_streams:
            yield "Streams", f"{fit.max_streams:,}", "at most, because each keeps a state"


def _needs(fit: Fit) -> str:
    gpus, share = fit.gpus_needed, _share_needed(fit)
    needs = f"It needs {gpus} GPU{'s' * (gpus > 1)}." if gpus else "No number of these GPUs is enough."
    if share and share <= _SMALL_SHARE:
        room = f" with one session of {fit.context:,} tokens" if fit.shape.has_cache else ""
        needs = f"It needs only part of a GPU: gpu_share = {share:g} serves it{room}."
    return needs + (f" Its heads allow gpus_per_replica = {one_of(fit.gpus_allowed)}." if fit.shape.heads else "")


def _share_needed(fit: Fit) -> float | None:
    """Returns the least share that holds the context shown, since a smaller share would shorten the context."""
    return None if fit.shape.unknown_layout else replace(fit, context_length=fit.context).share_needed
