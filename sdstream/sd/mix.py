"""The votes' scores are added with weights that an online Newton step keeps tuned.

A late label is best judged against what the votes said when its row was served, since the fast
votes knew less then than they do now. So that this takes little room, a *served* record keeps
three outcomes: the answer, its rival, and all other classes as one.
"""

import numpy as np

from sdstream.native.floats import LANES, padded, softmax
from sdstream.native.jit import inline, tight
from sdstream.native.state import F32, F64, F64x2, Float, State, aligned
from sdstream.native.vectors import largest, load, maximum, minimum, store, total, zeros
from sdstream.sd.ballot import FIRST_WEIGHTS, N_SCORES, SCORES
from sdstream.sd.core import NO_CLASS, Reading

WIDTH = padded(N_SCORES)

FIRST_SPREAD = 0.1
WANDER = 0.003  # per row, of the best weights; less when labels are late, as stale news is noise
TELLING_MISS = 0.1  # a row with a smaller miss says less, and lets the weights wander less
# The best weights also change as a model matures, so a row's part in the curvature fades as this
# power of the model's age, counted from `FIRST_AGE` rows.
AGEING, FIRST_AGE = 1.5, 1_000
LONGEST_STEP = 0.2
LEAST_CURVE = 0.2  # for a row's own class, or one surprise would overshoot
# The recent vote's weight is capped. Without a served record the mix is tuned as if labels were
# immediate, which overrates that vote; and one row of a rare class moves it for every row.
RECENT, MOST_RECENT = SCORES.index("recent"), 0.45
FIRST_EVIDENCE, MOST_EVIDENCE = 8, 1_000
FADING_EVIDENCE, EVIDENCE_FADE = 50, 1e-4  # per row, so that a rare class's offset can still move
EVIDENCE_PER_LATE_ROW = 10  # added to the most
DELAY_MEMORY = 256  # rows, over which the labels' delay is averaged
WORTH_TUNING = 1e-4  # the least miss

ANSWER, RIVAL, OTHERS = range(3)
# A served record is the two classes, the part of the others' score that no weight changes, the
# ring's row count, and each vote's lead of the rival and of the others over the answer.
STAMP, RIVAL_LEADS, OTHERS_LEADS = 3, 4, 4 + N_SCORES
N_SERVED = OTHERS_LEADS + N_SCORES
STAMP_MASK = (1 << 24) - 1  # a float32 holds this exactly
NO_OTHERS = -100.0


class Mix(State):
    weights: F64  # a vector, with a lane per score
    spread: F64x2  # the inverse of the loss's curvature: how unsure the weights still are
    offsets: F32  # per class, added to the mix so that its mean probability matches its rate
    evidence: F32  # per class, the curvature behind its offset
    delay: float  # the mean number of rows by which labels are late
    most_recent: float
    forgetting: float  # of the curvature, per row
    # Room to work in
    mean: F64
    gap: F64
    scores: F32  # of a served record's three outcomes
    p: F32


def make_mix() -> Mix:
    mix = Mix(spread=aligned((WIDTH, WIDTH), np.float64), p=aligned(LANES, np.float32))
    mix.weights, mix.mean, mix.gap = aligned((3, WIDTH), np.float64)
    mix.scores = aligned((N_SCORES + 1) * LANES, np.float32)
    mix.weights[:N_SCORES] = list(FIRST_WEIGHTS.values())
    mix.spread[:N_SCORES, :N_SCORES] = FIRST_SPREAD * np.eye(N_SCORES)
    return mix


@inline
def combine(mix: Mix, offsets: F32, scores: F32, stride: int) -> None:
    """Write the mixed scores after the votes' own."""
    for c in range(0, stride, LANES):
        mixed = load(offsets, c, LANES)
        for vote in range(N_SCORES):
            mixed += load(scores, vote * stride + c, LANES) * mix.weights[vote]
        store(scores, N_SCORES * stride + c, mixed)


@inline
def calibrate(mix: Mix, reading: Reading) -> None:
    """Rehearsal learns a rare class's rows by heart, and so rates new rows too low."""
    y, weight = reading.label, np.float32(reading.weight)
    most = MOST_EVIDENCE + EVIDENCE_PER_LATE_ROW * mix.delay
    if reading.replaced != NO_CLASS:
        mix.evidence[y] += weight
        mix.offsets[reading.replaced] -= weight / mix.evidence[reading.replaced]
    for c in range(0, len(reading.p) if reading.replaced == NO_CLASS else 0, LANES):
        given = load(reading.p, c, LANES) * weight
        evidence = load(mix.evidence, c, LANES)
        evidence += given - minimum(evidence, FADING_EVIDENCE) * EVIDENCE_FADE
        evidence = minimum(maximum(evidence, FIRST_EVIDENCE), most)
        store(mix.evidence, c, evidence)
        store(mix.offsets, c, load(mix.offsets, c, LANES) - given / evidence)
    mix.offsets[y] += weight / mix.evidence[y]


@tight
def record_served(mix: Mix, reading: Reading, n_classes: int, n_rows: int, served: F32) -> None:
    """`reading.best` and `reading.rival` are set."""
    scores, p, stride, best, rival = (
        reading.scores,
        reading.p,
        len(reading.p),
        reading.best,
        reading.rival,
    )
    rest = np.float32(0)
    for c in range(n_classes):
        rest += p[c] * (c != best and c != rival)
    fixed = np.log(rest / p[best]) + mix.offsets[best] if rest > 0 else NO_OTHERS
    for vote in range(N_SCORES):
        start, mean = vote * stride, np.float32(0)
        for c in range(n_classes if rest > 0 else 0):
            mean += (scores[start + c] - scores[start + best]) * p[c] * (c != best and c != rival)
        served[RIVAL_LEADS + vote] = scores[start + rival] - scores[start + best]
        served[OTHERS_LEADS + vote] = mean / rest if rest > 0 else 0
        fixed -= mix.weights[vote] * served[OTHERS_LEADS + vote]
    served[ANSWER], served[RIVAL], served[OTHERS] = best, rival, fixed
    served[STAMP] = n_rows & STAMP_MASK


@inline
def rows_late(served: F32, n_classes: int, n_rows: int) -> int:
    """How many rows were learned since the record was made; 0 if it is no sound record."""
    size = np.float32(0)
    for k in range(N_SERVED):
        size += abs(served[k])
    is_sound = size < 1e8 and 0 <= served[ANSWER] < n_classes and 0 <= served[RIVAL] < n_classes
    return (n_rows - int(served[STAMP])) & STAMP_MASK if is_sound else 0


@tight
def tune_on_served(mix: Mix, served: F32, label: int, weight: Float) -> None:
    scores, p = mix.scores, mix.p
    y = ANSWER if label == served[ANSWER] else RIVAL if label == served[RIVAL] else OTHERS
    if y == OTHERS and served[OTHERS] == NO_OTHERS:
        return  # the class was unknown then
    for vote in range(N_SCORES):
        scores[vote * LANES + RIVAL] = served[RIVAL_LEADS + vote]
        scores[vote * LANES + OTHERS] = served[OTHERS_LEADS + vote]
    p[ANSWER], p[RIVAL] = mix.offsets[int(served[ANSWER])], mix.offsets[int(served[RIVAL])]
    p[OTHERS] = served[OTHERS]
    combine(mix, p, scores, LANES)
    softmax(scores, N_SCORES * LANES, 3, p)
    tune(mix, scores, p, 3, y, weight)


@tight
def tune(mix: Mix, scores: F32, p: F32, n_classes: int, y: int, weight: Float) -> None:
    """`p` holds the probabilities that the mix gave a row of class y."""
    spread, mean, gap, stride = mix.spread, mix.mean, mix.gap, len(p)
    miss = 1 - p[y]
    if miss <= WORTH_TUNING:
        return
    for vote in range(N_SCORES):
        expected = zeros(np.float32, LANES)
        for c in range(0, stride, LANES):
            expected += load(scores, vote * stride + c, LANES) * load(p, c, LANES)
        mean[vote] = total(expected)

    # Each likely class adds to the curvature, which Sherman and Morrison's formula inverts.
    for c in range(n_classes):
        if p[c] > 0.02 * miss or c == y:
            v, length = zeros(np.float64, WIDTH), 0.0
            for vote in range(N_SCORES):
                v += load(spread, WIDTH * vote, WIDTH) * (scores[vote * stride + c] - mean[vote])
            store(gap, 0, v)
            for vote in range(N_SCORES):
                length += gap[vote] * (scores[vote * stride + c] - mean[vote])
            curve = weight * (max(p[c], LEAST_CURVE) if c == y else p[c])
            v *= curve / (1 + curve * length)
            for vote in range(N_SCORES):
                store(spread, WIDTH * vote, load(spread, WIDTH * vote, WIDTH) - v * gap[vote])

    for vote in range(N_SCORES):
        gap[vote] = 1 + mix.forgetting / 2 * (spread[vote, vote] < FIRST_SPREAD)
    for vote in range(N_SCORES):
        store(
            spread,
            WIDTH * vote,
            load(spread, WIDTH * vote, WIDTH) * (load(gap, 0, WIDTH) * gap[vote]),
        )

    step = zeros(np.float64, WIDTH)
    for vote in range(N_SCORES):
        gradient = weight * (scores[vote * stride + y] - mean[vote])
        step += load(spread, WIDTH * vote, WIDTH) * gradient
        if spread[vote, vote] < FIRST_SPREAD:
            spread[vote, vote] += WANDER**2 * min(miss / TELLING_MISS, 1) / (1 + mix.delay)
    step *= LONGEST_STEP / max(largest(maximum(step, 0.0 - step)), LONGEST_STEP)
    weights = mix.weights
    store(weights, 0, load(weights, 0, WIDTH) + step)
    # A weight that left its bounds is put back, and the others make up for it.
    for vote in range(N_SCORES):
        excess = min(weights[vote], 0)
        if vote == RECENT:
            excess += max(weights[vote] - mix.most_recent, 0)
        if excess:
            back = load(spread, WIDTH * vote, WIDTH) * (excess / spread[vote, vote])
            store(weights, 0, load(weights, 0, WIDTH) - back)
    store(weights, 0, maximum(load(weights, 0, WIDTH), 0.0))
