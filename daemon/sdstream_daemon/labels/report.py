"""A model's figures about late labels, and the reason when they are not being learned."""

from typing import Any

import numpy as np

from sdstream.protocol.policy import DAY
from sdstream_daemon.labels.ledger import FIGURES, State
from sdstream_daemon.storage.records import Record

# Learning has stalled when labels are held and none has had its turn for this long, or when this
# many have come during a wait that is this many times the usual one.
STALL_TIME = 2 * DAY
STALL_LABELS = 20
STALL_WAITS = 3

_IF_NEVER = (
    'set label_after with default_label{}, or with default_label_from="prediction" if only the '
    "model's mistakes are reported"
)


def report(record: Record) -> dict[str, Any]:
    """This reads nothing from the disk."""
    state = State.of(record)
    state.clock.tick()
    figures = np.frombuffer(state.figures, FIGURES)
    n_held = int(figures["n_held"].sum())
    n_lapsed = state.n_closed if record.policy.has_default else state.n_lapsed
    reason = stalled = None
    if n_held:
        reason, advice = _reason(record, state, figures)
        if advice and _is_overdue(state):
            stalled = f"learning has stalled with {n_held:,} labels held: {reason}. {advice}"
    return {
        "rows_waiting": state.n_unlabelled - n_lapsed,
        "rows_held": n_held,
        "rows_released": state.n_learned,
        "rows_expired": n_lapsed + state.n_expired,
        "held_reason": reason,
        "stalled": stalled,
    }


def _reason(record: Record, state: State, figures: Any) -> tuple[str, str | None]:
    """Why labels are held, and what would help unless that is as it should be."""
    if record.pause is not None:
        return "the model is paused", None
    if state.missing is None:
        if record.policy.label_after and state.settled < state.last:
            return "rows are learned when they reach the age label_after", None
        return (
            "they came after their turn, and wait for other rows to be mixed with",
            "If the newer rows get no labels, " + _IF_NEVER.format(""),
        )
    if state.provisional:
        wait = f"rows wait {state.provisional / DAY:.1f} days"
        if figures["n_corrections"].any():
            return f"labels are often corrected, so {wait} for their last one", None
        return (
            f"only one class has been reported, though others were expected, so {wait}",
            "If the labels will not be corrected, call release(), or set label_after to the age at "
            "which they are final",
        )
    if record.policy.has_default and state.n_learned:
        return (
            "a rollback took back labels of earlier rows, or those rows were given no answer",
            "Label those rows, or wait until they reach the end of the retention",
        )
    missing = [state.classes[code] for code in state.missing]
    heard = [state.classes[code] for code in np.flatnonzero(figures["n_labels"])]
    if not missing and len(heard) == 1:
        missing = [label for label in record.classes if label not in heard]
    if missing:
        reason = f"earlier rows have no label, and the labels of {_names(missing)} are behind"
    elif len(heard) == 1:
        reason = (
            f"earlier rows have no label, and only one class is known, {heard[0]!r}, which a model "
            "would give as its answer to everything"
        )
    else:
        reason = "earlier rows have no label, and more labels must show that no class is left out"
    likeliest = f"={missing[0]!r}" if missing else ""
    return reason, (
        f"If the other labels never come, {_IF_NEVER.format(likeliest)}. If they are only slow, "
        "learning resumes when they come, provided that retention is longer than their delay"
    )


def _is_overdue(state: State) -> bool:
    if state.progress_time is None:
        return False
    wait = state.last - state.progress_event
    is_piling_up = state.n_given >= STALL_LABELS and wait >= STALL_WAITS * state.usual_wait
    is_long = state.clock.now - state.progress_time >= STALL_TIME and wait > 0
    return is_long or (is_piling_up and state.missing is not None)


def _names(labels: list[Any]) -> str:
    return ", ".join(map(repr, labels[:10]))
