"""The rule that says whether labelled rows are a fair sample of the events, and so may be learned.

Walking the labelled rows in event order, each class runs up a debt: a CUSUM of the evidence that
its labels are being withheld. `docs/labels.md` gives the rule in words.
"""

import math
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

from sdstream.inputs.batches import Floats
from sdstream.native.jit import inline, kernel

WITHHELD = 8.0  # the hypothesis: a class is reported this many times less often than the others
OWN_SHARE = 0.25  # of a row's own probabilities in what is expected of it; the rest is their mean
LIMIT = 5.0  # in nats
MAX_DEBT = 40.0  # so that learning resumes soon after the labels do
SURPRISE = 1.0  # a row that adds this much to a debt waits to see what follows it

MIN_FAIR_LABELS = 50.0  # fewer say nothing of the share of rows that is usually labelled
FAIR_MEMORY = 2000.0  # in labels
MIN_EVIDENCE = 8.0  # labels, before a debt is forgiven
# Expected shares of a class: the usual outcome, and one beside which the others are rare
COMMON, NEARLY_ALL = 0.88, 0.97
RISKY = 1.5  # times the mean chance of any other outcome
PICKED = 0.5  # in nats
SLOW_MISSING = 0.25  # rows that may lack a label for each label of a slow class
LATELY = 64.0  # labels
ONE_SIDED = 0.9  # the share of them that one class has

# The state of a walk, for each class.
WALK = np.dtype(
    [
        ("debt", "<f8"),
        # Since the debt was last 0: the rows with a label, those without one, and those of these
        # that were not passed over for being surer. Then the class's served probability summed
        # over the labelled rows, both their own and the mean of the rows around them.
        ("labelled", "<f8"),
        ("unlabelled", "<f8"),
        ("unexplained", "<f8"),
        ("own", "<f8"),
        ("around", "<f8"),
        # In fair stretches, fading: the class's labels, and the rows that those stand for.
        ("fair_labels", "<f8"),
        ("fair_rows", "<f8"),
        ("lately", "<f8"),  # its labels in any stretch, fading quickly
    ]
)
Walk: TypeAlias = NDArray[Any]

UNFAIR, FAIR, STOP = range(3)  # learning may stop after a row of the last kind


@kernel
def walk(
    state: Walk,
    codes: NDArray[np.int64],
    gaps: NDArray[np.int64],
    by_doubt: NDArray[np.bool_],
    own: Floats,
    around: Floats,
    ages: Floats,
    patience: Floats,
    is_slow: NDArray[np.bool_],
) -> NDArray[np.int8]:
    """Judge labelled rows in event order, and bring `state` up to date.

    `codes` are the rows' classes, and `gaps` the number of unlabelled rows before each. `own` is
    each row's served probabilities, and `around` their mean over the rows before it; a row of
    zeros there means that the model knew too little. `patience` is, for each class, the age of rows
    past which its labels are no longer waited for. A row picked `by_doubt` from those before it is
    no sign that their labels are withheld.

    Until a fair stretch has shown what share of the rows is labelled, all are expected to be. That
    is waived while several classes are reported, unless one of them `is_slow`. Rows without a
    label are taken to be a slow class's, until they reach the age of its patience.
    """
    verdicts, any_slow = np.empty(len(codes), np.int8), is_slow.any()
    for i in range(len(codes)):
        fair_labels = fair_rows = informed = lately = most_lately = 0.0
        state[codes[i]].lately += 1
        for c in range(len(state)):
            fair_labels += state[c].fair_labels
            fair_rows += state[c].fair_rows
            informed += around[i, c]
            state[c].lately *= 1 - 1 / LATELY
            lately += state[c].lately
            most_lately = max(most_lately, state[c].lately)
        if fair_labels >= MIN_FAIR_LABELS:
            usual_share = fair_labels / fair_rows
        elif not any_slow and most_lately < ONE_SIDED * lately and _is_covered(state, around[i]):
            usual_share = 0.0
        else:
            usual_share = 1.0
        verdict = STOP
        for c in range(len(state)):
            s = state[c]
            if informed:
                rise = _evidence(own[i, c] / informed, around[i, c] / informed)
            else:
                share = (s.fair_labels + 0.5) / (fair_labels + 0.5 * len(state))
                rise = -math.log1p(share * (1 / WITHHELD - 1))
            if c == codes[i]:
                rise -= math.log(WITHHELD)
            if is_slow[c] and ages[i] < patience[c]:
                rise = gaps[i] - SLOW_MISSING * (c == codes[i])
            s.labelled += 1
            s.unlabelled += gaps[i]
            s.unexplained += 0 if by_doubt[i] and not any_slow else gaps[i]
            s.own += own[i, c] if informed else 0.0
            s.around += around[i, c]
            before = s.debt
            s.debt = min(before + rise, s.unexplained, MAX_DEBT)
            is_due = s.debt > LIMIT and ages[i] >= patience[c]
            if s.debt <= 0 or (is_due and _may_have_gone(s, usual_share)):
                s.debt = s.labelled = s.unlabelled = s.unexplained = s.own = s.around = 0.0
            elif s.debt > LIMIT:
                verdict = UNFAIR
            elif s.debt >= before + SURPRISE:
                verdict = min(verdict, FAIR)
        verdicts[i] = verdict
        if verdict == STOP or (verdict == FAIR and informed):
            for c in range(len(state)):
                state[c].fair_labels *= 1 - 1 / FAIR_MEMORY
                state[c].fair_rows *= 1 - 1 / FAIR_MEMORY
            state[codes[i]].fair_labels += 1
            state[codes[i]].fair_rows += 1 + gaps[i]
    return verdicts


@inline
def _evidence(own: float, around: float) -> float:
    """What a labelled row adds to the debt of a class that is not its own, in nats."""
    expected = min(OWN_SHARE * own + (1 - OWN_SHARE) * around, 1.0)
    evidence = -math.log1p(expected * (1 / WITHHELD - 1))
    if around > NEARLY_ALL:
        # The other classes are too rare for their labels to show that rows were picked for looking
        # risky, so the look itself counts.
        evidence += PICKED if 1 - own > RISKY * (1 - around) else -PICKED
    return evidence


@inline
def _may_have_gone(debtor: Any, usual_share: float) -> bool:
    """Rows are labelled about as often as ever, and not just those that looked unusual."""
    n, own, around = debtor.labelled, debtor.own, debtor.around
    # Picking doubtful rows does no harm unless it hides a class that has most of the rows.
    is_absent = debtor.lately < (1 - ONE_SIDED) * min(n, LATELY)
    is_picked = around > (0.5 if is_absent else COMMON) * n and n - own > RISKY * (n - around)
    is_as_often = n / (n + debtor.unlabelled) >= usual_share / 2
    return bool(n >= MIN_EVIDENCE and is_as_often and not is_picked)


@inline
def _is_covered(state: Walk, around: Floats) -> bool:
    """Whether the classes that have lately been missing are expected in under half of the rows."""
    lately = missing = 0.0
    for c in range(len(state)):
        lately += state[c].lately
    for c in range(len(state)):
        missing += around[c] if state[c].lately * WITHHELD < around[c] * lately else 0.0
    return missing < 0.5


def warm_up() -> None:
    integers, numbers, matrix = np.zeros(0, np.int64), np.zeros(0), np.zeros((0, 0))
    flags = numbers > 0
    walk(np.zeros(0, WALK), integers, integers, flags, matrix, matrix, numbers, numbers, flags)
