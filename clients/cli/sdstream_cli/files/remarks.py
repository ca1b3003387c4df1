"""Notes on columns that probably do not mean what the user takes them to."""

import re
from collections.abc import Iterator

import numpy as np

from sdstream.inputs.tables import Batch, Coded, Floats, Table
from sdstream.inputs.units import quantities
from sdstream_cli.failures import listed
from sdstream_cli.files.formats.base import fold
from sdstream_cli.files.options import FileOptions
from sdstream_cli.files.spelling import GAPS

SAMPLED_WORDS = 200
MANY_IDS = 20  # in a column that is named like ids
MANY_CODES = 200  # in any other
MOST_DISTINCT = 0.95  # of the rows: an id that never comes again has no history
IN_THREES = re.compile(rf"-?[1-9]\d?\d?([{GAPS}]\d\d\d)+(\.\d+)?")
ID_NAME = re.compile(
    r"[a-z]I[dD]$|(?i:(^|[^a-z])(id|uuid|guid|nbr|ip|user|customer|client|card|account|merchant"
    r"|shop|seller|terminal|device|sensor|patient|email)(_?(id|no|num|number|key))?$)"
)


class Remarks:
    """Each column gets at most one."""

    def __init__(self, options: FileOptions, is_for_new_model: bool) -> None:
        self._done = {fold(name) for name in (*options.categorical, *options.entities)}
        self._seeks_entities = is_for_new_model and bool(options.target) and not options.entities

    def on(self, batch: Batch) -> Iterator[str]:
        if not isinstance(batch, Table):
            return
        if self._seeks_entities:
            self._seeks_entities = False
            names = [str(name) for j, name in enumerate(batch.names) if _holds_ids(batch, j)]
            if names:
                yield (
                    f"the values of {listed(names)} look like ids that recur; "
                    f"a model made with --entities {','.join(names)} would use their history"
                )
        for j, words in batch.texts.items():
            name = str(batch.names[j])
            if fold(name) not in self._done and (remark := _remark(words, batch.numbers[:, j])):
                self._done.add(fold(name))
                yield f"column {name!r} {remark}"


def _remark(words: Coded[str], numbers: Floats) -> str | None:
    sample = words.values[:SAMPLED_WORDS]
    amounts = quantities(sample)
    examples = {unit: sample[i] for i, (_, unit) in reversed(amounts.items())}
    if len(examples) > 1 and 2 * len(amounts) > len(sample):
        first, second = sorted(examples.values(), key=sample.index)[:2]
        return f"mixes units, as in {first!r} and {second!r}; only one of them is read as numbers"
    if all(map(IN_THREES.fullmatch, sample)):
        return (
            f"has digits in groups, such as {sample[0]!r}; if these are numbers, give --decimal ."
        )
    strays = [word for i, word in enumerate(sample) if i not in amounts]
    if strays and np.isnan(numbers).mean() < 0.5:
        hint = " (--categorical if all are codes)" if strays[0].isdigit() else ""
        return f"has text among its numbers{hint}; {strays[0][:40]!r} is read as a category"
    return None


def _holds_ids(table: Table, j: int) -> bool:
    name, numbers = table.names[j], table.numbers[:, j]
    numbers = numbers[numbers == numbers]
    words = table.texts[j].values if j in table.texts else []
    is_named = bool(ID_NAME.search(str(name)))
    if name in table.dates or not (is_named or len(words) > len(numbers)):
        return False
    sample = words[:SAMPLED_WORDS]
    if (numbers != numbers.round()).any() or quantities(sample):
        return False
    if not is_named and any(" " in word.strip() for word in sample):
        return False
    n_rows = len(numbers) + (np.count_nonzero(table.texts[j].codes >= 0) if words else 0)
    n_distinct = len(np.unique(numbers)) + len(words)
    return bool((MANY_IDS if is_named else MANY_CODES) <= n_distinct <= MOST_DISTINCT * n_rows)
