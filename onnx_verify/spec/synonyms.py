"""Which words of a sentence may be replaced, and by what."""

import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from onnx_verify.errors import InputError
from onnx_verify.spec.files import read_json_object
from onnx_verify.spec.text import Sentence, Tokenizer, token_name

WordLists = Mapping[str, Sequence[str]]
_WORD = re.compile(r"\w+(?:['’-]\w+)*")


@dataclass(frozen=True)
class Slot:
    """A word and what may stand in its place. Choice 0 is the word itself.

    Attributes:
        start: Its first token in the sentence.
        span: Its characters in the sentence.
        choices: The tokens of each choice. No two are equal.
    """

    start: int
    span: tuple[int, int]
    words: tuple[str, ...]
    choices: tuple[tuple[int, ...], ...]

    @property
    def stop(self) -> int:
        return self.start + len(self.choices[0])


@dataclass(frozen=True)
class Substitutions:
    """Every sentence made by picking one choice in each slot.

    Attributes:
        left_out: One line for each listed replacement that is not covered, with the reason.
    """

    sentence: Sentence
    slots: tuple[Slot, ...]
    left_out: tuple[str, ...] = ()

    def ids(self, pick: Sequence[int]) -> list[int]:
        ids = list(self.sentence.ids)
        for slot, choice in zip(self.slots[::-1], pick[::-1], strict=True):
            ids[slot.start : slot.stop] = slot.choices[choice]
        return ids

    def parts(self, pick: Sequence[int]) -> tuple[tuple[str, str | None], ...]:
        """The sentence in pieces, each with the word that it replaces or with None."""
        text, done = self.sentence.text, 0
        parts: list[tuple[str, str | None]] = []
        for slot, choice in zip(self.slots, pick, strict=True):
            if choice:
                parts += [(text[done : slot.span[0]], None), (slot.words[choice], slot.words[0])]
                done = slot.span[1]
        return tuple(part for part in (*parts, (text[done:], None)) if part[0])

    def count(self, max_swaps: int | None = None) -> int:
        """How many sentences differ from the original in at most `max_swaps` words."""
        by_swaps = [1]
        for slot in self.slots:
            swapped = [0, *(count * (len(slot.choices) - 1) for count in by_swaps)]
            by_swaps = [a + b for a, b in zip([*by_swaps, 0], swapped, strict=True)]
        return sum(by_swaps[: None if max_swaps is None else max_swaps + 1])


def read_word_lists(path: Path) -> WordLists:
    return checked_word_lists(read_json_object(path), str(path))


def checked_word_lists(lists: Mapping[str, Any], where: str) -> WordLists:
    for word, others in lists.items():
        if not isinstance(others, list | tuple) or not all(isinstance(o, str) for o in others):
            raise InputError(f"{where}: the synonyms of {word!r} must be a list of strings")
    return lists


def _slot(start: int, span: tuple[int, int], choices: Mapping[tuple[int, ...], str]) -> Slot:
    return Slot(start, span, tuple(choices.values()), tuple(choices))


def from_ids(
    ids: Sequence[int], synonym_ids: Sequence[Sequence[int]], tokenizer: Tokenizer | None
) -> Substitutions:
    """One slot for each token that has a list of other ids."""
    sentence = Sentence.spelled(ids, tokenizer)
    slots = (
        _slot(at, sentence.spans[at], {(i,): token_name(i, tokenizer) for i in (ids[at], *others)})
        for at, others in enumerate(synonym_ids)
    )
    return Substitutions(sentence, tuple(slot for slot in slots if len(slot.choices) > 1))


def word_spans(text: str, lists: WordLists) -> Iterator[tuple[int, int]]:
    """What stands between spaces is a word if it is listed, or else without its punctuation."""
    for chunk in re.finditer(r"\S+", text):
        if _listed(chunk[0], lists):
            yield chunk.span()
        else:
            yield from (word.span() for word in _WORD.finditer(text, *chunk.span()))


def token_range(sentence: Sentence, span: tuple[int, int]) -> range:
    """The tokens that hold any of these characters."""
    held = [at for at, (a, b) in enumerate(sentence.spans) if a < span[1] and b > span[0]]
    return range(held[0], held[-1] + 1) if held else range(0)


def _listed(word: str, lists: WordLists) -> list[str]:
    """A capitalised word also takes the list of its lower-case form, capitalised alike."""
    lower = lists.get(word.lower(), ()) if word != word.lower() else ()
    shouted = word.isupper() and len(word) > 1
    alike = (other.upper() if shouted else other[:1].upper() + other[1:] for other in lower)
    return [*lists.get(word, ()), *alike]


def from_words(
    sentence: Sentence, lists: WordLists, tokenizer: Tokenizer, more: WordLists | None = None
) -> Substitutions:
    """Each synonym is tokenised in its place in the sentence, as the model would get it.

    `more` has further lists, for words exactly as the sentence spells them.
    """
    text, slots = sentence.text, list[Slot]()
    left_out = [
        f"the list for {key!r}: only single words are replaced"
        for key in lists
        if " " in key and lists[key] and f" {key.lower()} " in f" {text.lower()} "
    ]
    for first, last in word_spans(text, lists):
        word, tokens = text[first:last], token_range(sentence, (first, last))
        others = [*_listed(word, lists), *(more or {}).get(word, ())]
        if others and (not tokens or (slots and tokens.start < slots[-1].stop)):
            left_out.append(f"the list for {word!r}: the word has no token of its own")
            continue
        before, after = sentence.ids[: tokens.start], sentence.ids[tokens.stop :]
        choices = {sentence.ids[tokens.start : tokens.stop]: word}
        for other in others:
            ids = tokenizer.encode(text[:first] + other + text[last:]).ids
            own = ids[len(before) : len(ids) - len(after)]
            if before + own + after == ids:
                choices.setdefault(own, other)
            else:
                left_out.append(f"{other!r} for {word!r}: it changes the tokens of other words")
        if len(choices) > 1:
            slots.append(_slot(tokens.start, (first, last), choices))
    return Substitutions(sentence, tuple(slots), tuple(left_out))
