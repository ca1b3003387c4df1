"""The names of the history's features, and what they say in plain words."""

import functools
import re
import zlib
from typing import NamedTuple

from sdstream.history import layout

EVENT_NUMBER = "event number"  # the field that `observe_one` adds; it is no feature
LONGEST_PART = 200  # of a name; three parts stay within the limit on a name's length
LABEL_PREFIX = "label:"  # keeps a label that looks like a number a category


class Wording(NamedTuple):
    """`{0}` is the entity column, `{1}` an amount or a class, and `{2}` the value."""

    name: str
    phrase: str
    sentence: str
    unit: str = "number"


WORDINGS = {
    layout.COUNT: Wording(
        "earlier events", "this {0}'s number of earlier events", "this {0} has {2} earlier events"
    ),
    layout.SHARE: Wording(
        "share of all events",
        "this {0}'s share of all events",
        "this {0} has {2} of all events",
        "share",
    ),
    layout.SINCE_EVENT: Wording(
        "{1} since last event",
        "{1} since this {0}'s last event",
        "this {0}'s last event was {2} ago",
        "span",
    ),
    layout.GAP: Wording(
        "{1} between recent events",
        "{1} between this {0}'s recent events",
        "this {0}'s recent events were {2} apart",
        "span",
    ),
    layout.SINCE_OTHER_LABEL: Wording(
        "{1} since label changed",
        "{1} since this {0}'s label changed",
        "this {0}'s label changed {2} ago",
        "span",
    ),
    layout.LAST_LABEL: Wording(
        "last label", "this {0}'s last label", "this {0}'s last label is {2}"
    ),
    layout.LIKELIEST_LABEL: Wording(
        "usual label", "this {0}'s usual label", "this {0}'s usual label is {2}"
    ),
    layout.LIKELIEST_SHARE: Wording(
        "share of usual label",
        "the share of this {0}'s usual label",
        "{2} of this {0}'s labels are its usual one",
        "share",
    ),
    layout.RUNNER_UP: Wording(
        "second label",
        "this {0}'s second likeliest label",
        "this {0}'s second likeliest label is {2}",
    ),
    layout.LATELY_OVER_USUAL: Wording(
        "{1} lately over usual",
        "recent {1} over this {0}'s usual",
        "{1} has lately been {2} × this {0}'s usual",
    ),
    layout.OVER_USUAL: Wording(
        "{1} over usual", "{1} over this {0}'s usual", "{1} is {2} × this {0}'s usual"
    ),
    layout.RECENT_SHARE: Wording(
        "recent share of label {1}",
        "this {0}'s recent share of label {1}",
        "{2} of this {0}'s recent labels are {1}",
        "share",
    ),
    layout.CLASS_SHARE: Wording(
        "share of label {1}",
        "this {0}'s share of label {1}",
        "about {2} of this {0}'s labels are {1}",
        "share",
    ),
}
_PATTERNS = [
    (re.compile("(.*?): " + wording.name.format("", "(.*)") + "()", re.S), wording)
    for wording in WORDINGS.values()
]
_SPANS = ("days", 86_400), ("hours", 3_600), ("minutes", 60)


def feature_name(entity: object, figure: int, subject: object = "") -> str:
    return f"{shortened(entity)}: {WORDINGS[figure].name.format('', shortened(subject))}"


def shortened(part: object) -> str:
    if len(text := str(part)) <= LONGEST_PART:
        return text
    return f"{text[:LONGEST_PART]}…{zlib.crc32(text.encode()):08x}"


@functools.lru_cache(4_096)
def parse(name: object) -> tuple[Wording, str, str] | None:
    """A feature's wording, entity column and subject, if its name is like one of the history's."""
    if isinstance(name, str) and ": " in name:
        for pattern, wording in _PATTERNS:
            if match := pattern.fullmatch(name):
                return wording, match[1], match[2]
    return None


def phrase(name: object) -> str | None:
    """What a feature measures, to stand before a comparison in a rule.

    >>> phrase("shop: recent share of label True")
    "this shop's recent share of label True"
    """
    parts = parse(name)
    return parts[0].phrase.format(*parts[1:]) if parts else None


def sentence(name: object, value: float | str) -> str | None:
    """What a feature's value says of an event.

    >>> sentence("card: amount over usual", 4.2137)
    "amount is 4.2 × this card's usual"
    >>> sentence("card: seconds since last event", 9_000)
    "this card's last event was 2.5 hours ago"
    """
    if not (parts := parse(name)):
        return None
    wording, entity, subject = parts
    if isinstance(value, str):
        text = value.removeprefix(LABEL_PREFIX)
    elif value != value:
        return f"{phrase(name)} is not known"
    elif wording.unit == "share":
        text = f"{_rounded(100 * value)}%"
    elif wording.unit == "span":
        spans = [span for span in _SPANS if subject == "seconds" and value >= 2 * span[1]]
        unit, length = spans[0] if spans else (subject, 1)
        text = f"{_rounded(value / length)} {unit}"
    else:
        text = _rounded(value)
    return wording.sentence.format(entity, subject, text)


def _rounded(value: float) -> str:
    return f"{value:,.0f}" if abs(value) >= 10 else f"{value:.2g}"
