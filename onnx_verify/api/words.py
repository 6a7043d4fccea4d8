"""The verb `synonyms`: does every sentence made by swapping words keep the class?"""

import os
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np

from onnx_verify.api.classifier import Classifier, StrPath, load
from onnx_verify.api.running import Progress, timed, verdict_fields
from onnx_verify.api.samples import sample_of_ids
from onnx_verify.api.subject import Subject
from onnx_verify.errors import InputError
from onnx_verify.graph import Lookup
from onnx_verify.options import Options
from onnx_verify.solve import Outcome
from onnx_verify.solve.result import SynonymResult
from onnx_verify.solve.synonym_frames import SentenceModel
from onnx_verify.solve.synonym_search import Runner
from onnx_verify.solve.synonyms import decide_synonyms
from onnx_verify.spec.cases import Case
from onnx_verify.spec.synonyms import (
    Substitutions,
    WordLists,
    checked_word_lists,
    from_ids,
    from_words,
    read_word_lists,
)
from onnx_verify.spec.text import TextInputs
from onnx_verify.spec.vocabulary import nearest_words


def word_lists(given: StrPath | WordLists | None) -> WordLists | None:
    if isinstance(given, str | os.PathLike):
        return read_word_lists(Path(given))
    return None if given is None else checked_word_lists(given, "synonyms")


def check_counts(neighbours: int | None, max_swaps: int | None) -> None:
    for name, value in (("neighbours", neighbours), ("max-swaps", max_swaps)):
        if value is not None and value < 0:
            raise InputError(f"--{name} must not be negative, and it is {value}")


def synonyms(
    model: StrPath | Classifier,
    text: str | Case,
    *,
    synonyms: StrPath | Mapping[str, Sequence[str]] | None = None,
    neighbours: int | None = None,
    max_swaps: int | None = None,
    label: int | str | None = None,
    options: Options | None = None,
    progress: Progress | None = None,
) -> SynonymResult:
    """Whether the class holds for every combination of replacements in a sentence.

    Args:
        text: A sentence, or a `Case`. Its `synonym_ids` count if no other replacements are given.
        synonyms: For each word the words that may replace it, or a JSON file of those.
        neighbours: Let each word be replaced by so many of the nearest in the embedding table.
        max_swaps: The most words that may change at once. By default all.
        label: The class that must hold. By default the `Case`'s label, or the predicted class.
        progress: Hears a few words about each step.
    """
    case = text if isinstance(text, Case) else Case(text=text)
    check_counts(neighbours, max_swaps)

    def query(options: Options) -> SynonymResult:
        classifier, lists = load(model), word_lists(synonyms)
        inputs = TextInputs(classifier.model.inputs, classifier.tokenizer)
        words = _listed(classifier, case, lists, neighbours)
        sample = sample_of_ids(classifier, words.sentence.ids)
        subject = Subject(classifier, sample, options, label=case.label if label is None else label)
        if neighbours:
            words = _with_neighbours(classifier, words, lists or {}, neighbours, subject)
        swaps = len(words.slots) if max_swaps is None else min(max_swaps, len(words.slots))
        sentences = SentenceModel(classifier.model, inputs, words, options)
        _check_fit(sentences, swaps, subject.network.lookup)
        runner = Runner(sentences, subject.label, subject.condition, options)
        outcome = decide_synonyms(runner, swaps, options, progress)
        start = inputs.start(len(words.sentence.ids))
        result = SynonymResult(
            id=case.id,
            **verdict_fields(outcome),
            sentences=words.count(swaps),
            evaluated=runner.evaluated,
            region=_describe(words, swaps),
            positions=tuple(start + at for s in words.slots for at in range(s.start, s.stop)),
            left_out=words.left_out,
            notes=tuple(_notes(outcome, sentences)),
            **subject.facts(None),
        )
        if outcome.point is None:
            return result
        pick = outcome.point.tolist()
        return replace(
            result,
            counterexample=sentences.feed(pick),
            outputs=sentences.run(pick).outputs,
            sentence=words.parts(pick),
        )

    return timed(query, options)


def _listed(
    classifier: Classifier, case: Case, lists: WordLists | None, neighbours: int | None
) -> Substitutions:
    if lists is None and neighbours is None:
        if case.input_ids is None or case.synonym_ids is None:
            raise InputError("give --synonyms FILE, --neighbours K, or cases with synonym_ids")
        return from_ids(case.input_ids, case.synonym_ids, classifier.tokenizer)
    if case.text is None:
        raise InputError("--synonyms and --neighbours need the sentence as text")
    tokenizer = classifier.needed_tokenizer()
    return from_words(tokenizer.encode(case.text), lists or {}, tokenizer)


def _with_neighbours(
    classifier: Classifier, words: Substitutions, lists: WordLists, count: int, subject: Subject
) -> Substitutions:
    lookup, tokenizer = subject.network.lookup, classifier.needed_tokenizer()
    if lookup is None:
        raise InputError("--neighbours needs an embedding table, and none was found in the model")
    nearest = nearest_words(words.sentence, count, lookup.table, tokenizer)
    return from_words(words.sentence, lists, tokenizer, nearest)


def _check_fit(sentences: SentenceModel, max_swaps: int, lookup: Lookup | None) -> None:
    """Refuses at once if the model cannot take one of the sentences."""
    slots = sentences.words.slots
    highest = max((i for slot in slots for choice in slot.choices for i in choice), default=0)
    if lookup is not None and highest >= len(lookup.table):
        raise InputError(
            f"a synonym has the id {highest}, but the model's table has {len(lookup.table)} rows"
        )
    lengths = [np.array([*map(len, slot.choices)]) for slot in slots]
    growing = np.argsort([own[0] - own.max() for own in lengths])[:max_swaps]
    try:
        sentences.run([int(own.argmax()) * (at in growing) for at, own in enumerate(lengths)])
    except InputError as error:
        raise InputError(f"with its longest synonyms, {error}") from None


def _notes(outcome: Outcome, sentences: SentenceModel) -> Iterator[str]:
    yield from (f"not covered: {line}" for line in sentences.words.left_out)
    yield from dict.fromkeys(sentences.notes)
    rounding = 2 * sentences.rounding  # a margin is the difference of two scores
    if outcome.verdict == "verified" and (outcome.margin or 0) <= rounding:
        yield f"the margin is within onnxruntime's rounding, which moves it by up to {rounding:.2g}"


def _describe(words: Substitutions, max_swaps: int) -> str:
    count, others = len(words.slots), sum(len(slot.choices) - 1 for slot in words.slots)
    if not count:
        return "the sentence alone, as none of its words has a replacement"
    limit = f", at most {max_swaps} at a time" if max_swaps < count else ""
    return f"{others} replacement{'s' * (others > 1)} for {count} word{'s' * (count > 1)}{limit}"
