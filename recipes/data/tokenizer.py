"""A Hugging Face tokenizer, and documents of any length through it on every core."""

import re
from collections.abc import Iterable, Iterator
from functools import cache
from pathlib import Path
from typing import NamedTuple

import numpy as np

from moe_kernels.recipes.errors import InputError, explained
from moe_kernels.recipes.io.files import checksum_of

_PIECE = 2**14  # characters that one thread takes
_BATCH = 2**20  # characters in flight
# Where a long document is cut: before a word's space, or else at the start of a line. No token spans either.
_CUTS = (re.compile(r".*\S(?= \w)", re.DOTALL), re.compile(r".*\S\n(?=\w)", re.DOTALL))


class _Piece(NamedTuple):
    """`lead` stands for the text before the cut, since many tokenizers start each input with a space."""

    lead: str
    text: str
    is_last: bool


class Tokenizer:
    """The tokenizer of a name on the Hub, or in a folder. No code that comes with it is run.

    Attributes:
        size: one more than its highest token.
        checksum: of its vocabulary and rules.
    """

    def __init__(self, name: str) -> None:
        from tokenizers import Tokenizer as Backend
        from transformers import AutoTokenizer  # takes seconds, which a run on bytes need not wait

        with explained(f"data.tokenizer = {name!r} is no tokenizer's name or folder", Exception):
            self.pretrained = AutoTokenizer.from_pretrained(name, trust_remote_code=False)
            self.backend = Backend.from_str(self.pretrained.backend_tokenizer.to_str())
        ends = self.pretrained.eos_token_id, self.pretrained.sep_token_id
        if ends == (None, None):
            raise InputError(f"data.tokenizer = {name!r} has no end-of-text token to put between documents")
        self.end_of_text = next(token for token in ends if token is not None)
        self.backend.no_truncation()
        self.backend.no_padding()
        self.backend.encode_special_tokens = True  # a document's "<|endoftext|>" is text like any other
        vocabulary = self.backend.get_vocab()
        self.size = max(vocabulary.values()) + 1
        self.dtype = np.dtype("<u2" if self.size <= 2**16 else "<u4")
        self.vocabulary_checksum = checksum_of(vocabulary)
        self.checksum = checksum_of([self.backend.to_str(), self.end_of_text])

    def encode(self, text: str) -> list[int]:
        """The tokens of a text, with none added."""
        return self.backend.encode(text, add_special_tokens=False).ids

    def decode(self, tokens: list[int]) -> str:
        """The text of tokens."""
        return self.backend.decode(tokens, skip_special_tokens=False)

    def save(self, folder: Path) -> None:
        """Write the files that `AutoTokenizer` reads."""
        with explained(f"cannot write {folder}", Exception):
            self.pretrained.save_pretrained(folder)

    def stream(self, documents: Iterable[Iterable[str]]) -> Iterator[bytes]:
        """The documents' tokens in `dtype`, each followed by the end-of-text token."""
        batch: list[_Piece] = []
        size = 0
        for document in documents:
            for piece in _pieces(document):
                batch.append(piece)
                if (size := size + len(piece.text) + 64) > _BATCH:  # an empty piece costs memory too
                    yield from self._encode_all(batch)
                    batch, size = [], 0
        yield from self._encode_all(batch)

    def _encode_all(self, batch: list[_Piece]) -> Iterator[bytes]:
        found = self.backend.encode_batch_fast([p.lead + p.text for p in batch], add_special_tokens=False)
        leads = {lead: self.encode(lead) for lead in {piece.lead for piece in batch}}
        for encoding, piece in zip(found, batch, strict=True):
            ids, lead = encoding.ids, leads[piece.lead]
            ids = (
                ids[len(lead) :] if ids[: len(lead)] == lead else self.encode(piece.text)
            )  # a token spans both
            yield np.array(ids + [self.end_of_text] * piece.is_last, self.dtype).tobytes()


@cache
def load_tokenizer(name: str) -> Tokenizer:
    """The settings and the data both need it, and loading takes a second."""
    return Tokenizer(name)


def _pieces(document: Iterable[str]) -> Iterator[_Piece]:
    """A document in short pieces. An empty one has none."""
    text = lead = ""
    for part in document:
        text, start = text + part, 0
        while len(text) - start > _PIECE:
            matches = (cut.match(text, start, start + _PIECE) for cut in _CUTS)
            end = next((match.end() for match in matches if match), start + _PIECE)
            yield _Piece(lead, text[start:end], is_last=False)
            start, lead = end, ".\n" if text[end - 1] == "\n" else "."
        text = text[start:]
    if text:
        yield _Piece(lead, text, is_last=True)
