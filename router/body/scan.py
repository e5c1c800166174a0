"""Finds a JSON object's top-level members one slice at a time, so that no body can stall the event loop."""

import asyncio

import numpy as np

from router import errors

MAX_DEPTH = 128
MAX_FIELDS = 256
SLICE_BYTES = 64 << 10

_QUOTE, _COMMA, _OPEN, _CLOSE = 1, 2, 3, 4
_KINDS = bytes(dict(zip(b'",{[}]', (1, 2, 3, 3, 4, 4), strict=True)).get(byte, 0) for byte in range(256))


async def member_offsets(body: bytearray, most: int = MAX_FIELDS) -> list[int]:
    """Returns the offsets of an object's or array's opening, of each comma between its members, and of its close."""
    cuts: list[int] = []
    start = depth = quotes = 0
    while start < len(body):
        # Blanking the escapes leaves only the quotes that open and close strings.
        text = body[start : start + SLICE_BYTES].replace(b"\\\\", b"__").replace(b'\\"', b"__")
        if text.endswith(b"\\") and len(text) > 1:
            del text[-1]  # this is half of an escape, so leave it for the next slice
        everything = np.frombuffer(text.translate(_KINDS), np.uint8)
        offsets = np.flatnonzero(everything != 0)
        if offsets.size:
            kinds = everything[offsets]
            quotes_so_far = quotes + np.cumsum(kinds == _QUOTE)
            kinds[quotes_so_far % 2 == 1] = 0
            opens, closes = kinds == _OPEN, kinds == _CLOSE
            depths = depth + np.cumsum(opens.astype(np.int8) - closes)
            at_top = ((depths == 1) & (opens | (kinds == _COMMA))) | ((depths == 0) & closes)
            cuts += (start + offsets[at_top][: most + 2]).tolist()
            quotes, depth = int(quotes_so_far[-1]), int(depths[-1])
            if depths.max() > MAX_DEPTH:
                raise errors.invalid(f"The request body is nested more than {MAX_DEPTH} levels deep. Flatten it.")
            if len(cuts) > most + 1:
                raise too_many_fields()
        start += len(text)
        if start < len(body):
            await asyncio.sleep(0)
    if depth or quotes % 2:
        raise errors.invalid_json("a string or a bracket is never closed")
    return cuts


def too_many_fields() -> errors.ApiError:
    return errors.invalid(f"The request body has more than {MAX_FIELDS} top-level fields. Remove those not needed.")
