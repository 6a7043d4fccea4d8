"""Sentences as token ids. Nothing is ever cut short: a proof must be about the text given."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import accumulate
from pathlib import Path

import numpy as np

from onnx_verify.arrays import Array
from onnx_verify.errors import InputError
from onnx_verify.spec.files import read_text
from onnx_verify.spec.tensors import Port

MAX_CHARACTERS = 1 << 20
_MASKS = ("attention_mask", "input_mask")  # a bare "mask" as often marks the padding
_SEGMENTS = ("token_type_ids", "segment_ids")
_POSITIONS = ("position_ids",)


@dataclass(frozen=True)
class Sentence:
    """Token ids without padding.

    Attributes:
        spans: The characters of `text` behind each token; empty for added tokens like [CLS].
    """

    ids: tuple[int, ...]
    text: str
    spans: tuple[tuple[int, int], ...]

    @classmethod
    def spelled(cls, ids: Sequence[int], tokenizer: "Tokenizer | None") -> "Sentence":
        """Ids that came without their text, written token by token."""
        tokens = [token_name(i, tokenizer) for i in ids]
        starts = accumulate((len(token) + 1 for token in tokens), initial=0)
        spans = ((start, start + len(token)) for start, token in zip(starts, tokens, strict=False))
        return cls(tuple(ids), " ".join(tokens), tuple(spans))


def token_name(token_id: int, tokenizer: "Tokenizer | None") -> str:
    return (tokenizer and tokenizer.token(token_id)) or f"#{token_id}"


class Tokenizer:
    """A `tokenizer.json` of the `tokenizers` library, with truncation turned into an error."""

    def __init__(self, path: Path, max_length: int | None = None) -> None:
        import tokenizers

        content = read_text(path / "tokenizer.json" if path.is_dir() else path)
        try:
            self._inner = tokenizers.Tokenizer.from_str(content)
        except Exception as error:  # the library raises nothing narrower
            raise InputError(f"{path} is not a tokenizer.json file: {error}") from None
        padding, truncation = self._inner.padding or {}, self._inner.truncation or {}
        limits = [limit for limit in (max_length, truncation.get("max_length")) if limit]
        self.max_length: int | None = min(limits, default=None)
        self.padded_length: int | None = padding.get("length")
        self.pads_left: bool = padding.get("direction") == "left"
        known = (self._inner.token_to_id(token) for token in ("[PAD]", "<pad>"))
        self.pad_id: int | None = padding.get(
            "pad_id", next((i for i in known if i is not None), None)
        )
        self._inner.no_padding()
        self._inner.no_truncation()

    def encode(self, text: str) -> Sentence:
        if len(text) > MAX_CHARACTERS:
            raise InputError(f"the text has more than the limit of {MAX_CHARACTERS:,} characters")
        try:
            encoding = self._inner.encode(text)
        except Exception as error:  # as above
            raise InputError(f"the tokenizer cannot encode the text: {error}") from None
        if not text.strip() or all(encoding.special_tokens_mask):
            raise InputError("the sentence is empty")
        return Sentence(tuple(encoding.ids), text, tuple(encoding.offsets))

    def token(self, token_id: int) -> str | None:
        return self._inner.id_to_token(token_id)

    def word(self, token_id: int) -> str:
        """The token as it is written in a sentence."""
        return str(self._inner.decode([token_id], skip_special_tokens=False)).strip()

    @cached_property
    def whole_words(self) -> Array:
        """The ids that a word of letters or digits gets when it stands alone in a sentence."""
        ids = sorted(self._inner.get_vocab(with_added_tokens=False).values())
        words = [word.strip() for word in self._inner.decode_batch([[i] for i in ids])]
        spaced = self._inner.encode_batch([f" {word}" for word in words], add_special_tokens=False)
        kept = zip(ids, words, spaced, strict=True)
        return np.array(
            [i for i, word, again in kept if word[:1].isalnum() and again.ids[-1:] == [i]]
        )


class TextInputs:
    """Fills a model's inputs from token ids: the ids, the mask, the segments and the positions."""

    def __init__(self, ports: Sequence[Port], tokenizer: Tokenizer | None) -> None:
        derived = (*_MASKS, *_SEGMENTS, *_POSITIONS)
        others = [port for port in ports if port.name not in derived]
        if len(others) != 1 or others[0].dtype.kind not in "iu":
            inputs = ", ".join(f"{port.name} ({port.dtype})" for port in ports)
            raise InputError(f"text cannot fill the model's inputs, {inputs}; use --input")
        self._ports, self._tokenizer = ports, tokenizer
        self.ids_port = others[0]
        shape = self.ids_port.shape
        self._fixed_length = shape[-1] if shape else None
        self._has_batch = not self.ids_port.ranked or len(shape) > 1
        limits = (self._fixed_length, tokenizer and tokenizer.max_length)
        self.max_length = min((limit for limit in limits if limit), default=None)

    def start(self, length: int) -> int:
        """The position of the first token of a sentence of this length."""
        left = self._tokenizer is not None and self._tokenizer.pads_left
        return self._padded_length(length) - length if left else 0

    def _padded_length(self, length: int) -> int:
        wanted = self._fixed_length or (self._tokenizer and self._tokenizer.padded_length)
        return max(length, wanted or 0)

    def feed(self, ids: Array) -> dict[str, Array]:
        """The inputs for a batch `[sentences, tokens]`, each with that batch axis in front."""
        count, length = ids.shape
        if self.max_length is not None and length > self.max_length:
            raise InputError(
                f"the sentence has {length} tokens, and the model takes at most {self.max_length}"
            )
        start, total = self.start(length), self._padded_length(length)
        pad_id = self._tokenizer.pad_id if self._tokenizer else None
        if total > length and pad_id is None and not any(p.name in _MASKS for p in self._ports):
            raise InputError(
                f"the model takes exactly {total} tokens, the sentence has {length}, "
                "and no padding token is known"
            )
        padded = np.full((count, total), pad_id or 0)
        mask = np.zeros_like(padded)
        padded[:, start : start + length], mask[:, start : start + length] = ids, 1
        arrays = {self.ids_port.name: padded}
        arrays |= dict.fromkeys(_MASKS, mask) | dict.fromkeys(_SEGMENTS, 0 * mask)
        arrays |= dict.fromkeys(_POSITIONS, np.maximum(mask.cumsum(1) - 1, 0))
        return {port.name: arrays[port.name].astype(port.dtype) for port in self._ports}

    def single(self, ids: Sequence[int]) -> dict[str, Array]:
        feed = self.feed(np.array([ids]))
        return feed if self._has_batch else {name: array[0] for name, array in feed.items()}


def unpadded(feed: dict[str, Array]) -> Array | None:
    """Which tokens of a feed are not padding, if it has a mask of zeros and ones."""
    masks = [feed[name] for name in _MASKS if name in feed and np.squeeze(feed[name]).ndim <= 1]
    usable = masks and np.isin(masks[0], (0, 1)).all() and masks[0].any()
    return masks[0].ravel() != 0 if usable else None
