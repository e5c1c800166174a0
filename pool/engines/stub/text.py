"""The stub's tokens, words and vectors. The same input always gives the same output, in any process."""

import functools
import hashlib
import math
import random
import re
import zlib
from collections.abc import Iterator
from itertools import islice

NOTICE = "This is a stub answer from gpu-pool, not from a real model."
THOUGHT = "The stub has nothing to think about."
VOCABULARY = 128_000

# Like real tokenizers, this gives about four characters per token in English, and one in scripts without spaces.
_TOKEN = re.compile(r" ?[A-Za-z]{1,6}| ?[0-9]{1,3}| ?\S|\s+")
_WORDS = re.findall(
    r" \w+",
    " the a of and to in each card model token stream pool answer router queue cache prompt batch step serves"
    " takes holds keeps sends waits first last short long ready free every with while then",
)


def tokenize(text: str, limit: int | None = None) -> list[str]:
    return [match[0] for match in islice(_TOKEN.finditer(text), limit)]


@functools.lru_cache(1 << 16)
def token_id(token: str | int) -> int:
    return zlib.crc32(ascii(token).encode()) % VOCABULARY


def seeded(*parts: object) -> random.Random:
    return random.Random(hashlib.sha256(ascii(parts).encode()).digest())


def sentence(rng: random.Random) -> list[str]:
    return [*tokenize(NOTICE), " Then", *islice(filler(rng), rng.randint(8, 32)), "."]


def filler(rng: random.Random) -> Iterator[str]:
    while True:
        yield rng.choice(_WORDS)


def embedding(text: str, dimensions: int) -> list[float]:
    """Returns a unit vector built from hashes of the words, so that texts that share words are close."""
    vector = [0.0] * dimensions
    for word in re.findall(r"\w+", text.lower()) or [text]:
        digest = hashlib.sha256(ascii(word).encode()).digest()
        for at in range(0, len(digest), 4):
            vector[int.from_bytes(digest[at : at + 3]) % dimensions] += (digest[at + 3] - 127.5) / 128
    norm = math.hypot(*vector)
    return [value / norm for value in vector] if norm else [1.0, *vector[1:]]


def relevance(query: str, document: str) -> float:
    """Returns the cosine similarity of the query's and the document's sets of words."""
    asked, found = (set(re.findall(r"\w+", text.lower())) for text in (query, document))
    return len(asked & found) / math.sqrt(len(asked) * len(found) or 1)
