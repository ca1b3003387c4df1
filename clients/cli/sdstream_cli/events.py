"""The parts of a kept event, as `lookup` and `review` print them."""

from typing import Any

from sdstream_cli.screens import ABSENT, moment, percent

DATES = (3e8, 2.5e11)  # seconds since 1970; a model's time column may instead count steps or days
LONGEST_VALUE = 200


def answer_text(event: dict[str, Any]) -> str:
    """The likeliest class and the next one, with their probabilities."""
    ranked = sorted(event["proba"].items(), key=lambda pair: -pair[1])
    shown = [f"{label} ({percent(share)})" for label, share in ranked[:2] if share]
    return ", ".join(shown) or "none"


def time_text(seconds: float | None) -> str:
    if seconds is None:
        return ABSENT
    return moment(seconds) if DATES[0] < seconds < DATES[1] else value_text(seconds)


def value_text(value: Any) -> str:
    if isinstance(value, float):
        return f"{value:.0f}" if value.is_integer() else f"{value:.8g}"
    text = "missing" if value is None else str(value)
    return text if len(text) <= LONGEST_VALUE else f"{text[:LONGEST_VALUE]}…"
