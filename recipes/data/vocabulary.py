"""How a run's tokens read as text: through its tokenizer, as bytes, or else as bare numbers."""

import re
from dataclasses import dataclass
from pathlib import Path

from moe_kernels.recipes.config.recipe import BYTE_VALUES, Recipe
from moe_kernels.recipes.data.tokenizer import Tokenizer, load_tokenizer
from moe_kernels.recipes.errors import InputError, explained

_CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")


@dataclass(frozen=True)
class Vocabulary:
    """`name` is what a checkpoint keeps of it, and `size` leaves out the padding of the model's."""

    name: str
    size: int
    tokenizer: Tokenizer | None = None

    @classmethod
    def of(cls, recipe: Recipe, tokenizer: Tokenizer | None, is_bytes: bool) -> "Vocabulary":
        """The tokenizer's, if there is one."""
        if tokenizer:
            return cls(tokenizer.vocabulary_checksum, tokenizer.size, tokenizer)
        return cls("bytes", BYTE_VALUES) if is_bytes else cls("numbers", recipe.model.vocab_size)

    def encode(self, prompt: str) -> list[int]:
        """At least one token: an empty prompt is the end of an earlier document."""
        with explained("the prompt is not Unicode text", UnicodeError):
            data = prompt.encode()
        if self.tokenizer:
            return self.tokenizer.encode(prompt) or [self.tokenizer.end_of_text]
        if self.name == "bytes":
            return list(data or b"\n")
        if not (words := prompt.split()) or not all(w.isdecimal() and int(w[:20]) < self.size for w in words):
            raise InputError(
                f"the run knows its tokens only as numbers: give some below {self.size} as the prompt, or "
                "name their tokenizer with --data.tokenizer"
            )
        return [int(word) for word in words]

    def decode(self, tokens: list[int]) -> str:
        """Text that is safe to print: a model may write a terminal's control codes."""
        if self.tokenizer:
            text = self.tokenizer.decode(tokens)
        else:
            text = (
                bytes(tokens).decode(errors="replace") if self.name == "bytes" else " ".join(map(str, tokens))
            )
        return _CONTROL.sub("?", text)


def tokenizer_of(recipe: Recipe, folder: Path | None) -> Tokenizer | None:
    """The run's own copy, so that it needs neither the Hub nor the folder that it came from."""
    if not recipe.data.tokenizer:
        return None
    has_copy = folder is not None and (folder / "tokenizer").is_dir()
    tokenizer = load_tokenizer(
        str(folder.absolute() / "tokenizer") if folder and has_copy else recipe.data.tokenizer
    )
    if tokenizer.size > (size := recipe.model.vocab_size):
        raise InputError(f"data.tokenizer has {tokenizer.size} tokens, but model.vocab_size = {size}")
    return tokenizer
