"""The rule that says whether labelled rows are a fair sample of the events, and so may be learned.

Walking the labelled rows in event order, each class runs up a debt: a CUSUM of the evidence that
its labels are being withheld. `docs/labels.md` gives the rule in words.
"""

import math
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

from sdstream.inputs.batches import Floats
from sdstream.native.jit import kernel

WITHHELD = 8.0  # the hypothesis: a class is reported this many times less often than the others
OWN_SHARE = 0.25  # of a row's own probabilities in what is expected of it; the rest is their mean
LIMIT = 5.0  # in nats
MAX_DEBT = 40.0  # so that learning resumes soon after the labels do
SURPRISE = 1.0  # a row that adds this much to a debt waits to see what follows it

MIN_FAIR_LABELS = 50.0  # fewer say nothing of the share of rows that is usually labelled
FAIR_MEMORY = 2000.0  # in labels
MIN_EVIDENCE = 8.0  # labels, before a debt is forgiven
COMMON = 0.8  # the expected share above which a class is the usual outcome

# The state of a walk, for each class.
WALK = np.dtype(
    [
        ("debt", "<f8"),
        # Since the debt was last 0: the rows with a label and without one, and the class's served
        # probability summed over the former, both their own and the mean of the rows around them.
        ("labelled", "<f8"),
        ("unlabelled", "<f8"),
        ("own", "<f8"),
        ("around", "<f8"),
        # In fair stretches, fading: the class's labels, and the rows that those stand for.
        ("fair_labels", "<f8"),
        ("fair_rows", "<f8"),
    ]
)
Walk: TypeAlias = NDArray[Any]

UNFAIR, FAIR, STOP = range(3)  # learning may stop after a row of the last kind


@kernel
def walk(
    state: Walk,
    codes: NDArray[np.int64],
    gaps: NDArray[np.int64],
    own: Floats,
    around: Floats,
    ages: Floats,
    patience: Floats,
) -> NDArray[np.int8]:
    """Judge labelled rows in event order, and bring `state` up to date.

    `codes` are the rows' classes, and `gaps` the number of unlabelled rows before each. `own` is
    each row's served probabilities, and `around` their mean over the rows before it; a row of
    zeros there means that the model knew too little. `patience` is, for each class, the age of rows
    past which its labels are no longer waited for.
    """
    verdicts = np.empty(len(codes), np.int8)
    for i in range(len(codes)):
        fair_labels = fair_rows = informed = 0.0
        for c in range(len(state)):
            fair_labels += state[c].fair_labels
            fair_rows += state[c].fair_rows
            informed += around[i, c]
        usual_share = fair_labels / fair_rows if fair_labels >= MIN_FAIR_LABELS else 1.0
        verdict = STOP
        for c in range(len(state)):
            s = state[c]
            if informed:
                expected = (OWN_SHARE * own[i, c] + (1 - OWN_SHARE) * around[i, c]) / informed
            else:
                expected = (s.fair_labels + 0.5) / (fair_labels + 0.5 * len(state))
            rise = -math.log1p(min(expected, 1.0) * (1 / WITHHELD - 1))
            if c == codes[i]:
                rise -= math.log(WITHHELD)
            s.labelled += 1
            s.unlabelled += gaps[i]
            s.own += own[i, c] if informed else 0.0
            s.around += around[i, c]
            before = s.debt
            s.debt = min(before + rise, s.unlabelled, MAX_DEBT)
            if s.debt > LIMIT and ages[i] >= patience[c] and s.labelled >= MIN_EVIDENCE:
                # The class may really have gone, if rows are labelled about as often as ever, and
                # the labelled ones are not just those that looked unusual.
                share = s.labelled / (s.labelled + s.unlabelled)
                is_common = s.around > COMMON * s.labelled
                is_picked = is_common and s.labelled - s.own > 2 * (s.labelled - s.around)
                if share >= usual_share / 2 and not is_picked:
                    s.debt = 0.0
            if s.debt <= 0:
                s.debt = s.labelled = s.unlabelled = s.own = s.around = 0.0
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


def warm_up() -> None:
    no_rows, no_answers = np.zeros(0, np.int64), np.zeros((0, 0))
    walk(np.zeros(0, WALK), no_rows, no_rows, no_answers, no_answers, np.zeros(0), np.zeros(0))
