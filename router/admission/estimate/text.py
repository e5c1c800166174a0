"""What a worker counts in a prompt, for the token estimate."""

from typing import NamedTuple


class Text(NamedTuple):
    """A prompt's size, counted in the kinds of content that tokenizers treat differently."""

    inputs: float = 1  # each input adds a chat template or special tokens
    letters: float = 0  # ASCII letters
    spaces: float = 0
    symbols: float = 0  # ASCII digits and punctuation
    alphabetic: float = 0  # characters of Greek, Cyrillic, Arabic, Indic and such scripts
    ideographic: float = 0  # all other characters: Chinese, Japanese, Korean, emoji
    media: float = 0
    token_ids: float = 0
