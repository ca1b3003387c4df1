"""Notice when the concept changes, and when it has long been still.

Two CUSUM statistics follow the model's misses, one for a rise and one for a fall. On a stream
whose misses always come in bursts, old rows are usually still worth having, so there the
threshold is raised out of reach.
"""

import numpy as np

from sdstream.native.jit import inline, tight
from sdstream.native.state import F64, I64, State
from sdstream.rectangles.ring import Ring, slot_of

RISE, FALL = range(2)
LAG = 200  # rows, after which a burst is over
MEMORY = 8_192  # rows, over which the stream's habits are averaged
CHANCE_BURSTINESS = 0.05  # rows in random order stay below this
PRIOR_ROWS = 256  # that the habits' starting values count for
USUAL_ROWS = 1_000  # over which the usual miss is averaged
RISE_SLACK, FALL_SLACK = 0.05, 0.1  # from the usual miss, within which a row is no surprise
LEARNING_ROWS = 4_096  # of a new concept, during which its misses fall anyway
LEAST_THRESHOLD, PER_LEVEL = 6, 14
CAUTION = 100  # per unit of burstiness beyond chance, by which thresholds are multiplied
SETTLING_ROWS = 32_768  # in random order, after which volatility has halved
LEAST_VOLATILITY = 0.2


class Watch(State):
    usual_miss: float
    burstiness: float  # how much oftener a miss is nearer to the last one than to one `LAG` ago
    surprise: F64  # for a rise and for a fall
    level: F64  # the mean of `surprise`
    threshold: F64
    calm: I64  # the last row at which `surprise` was zero
    began: int  # the first row of the present concept


def make_watch() -> Watch:
    calm = np.zeros(2, np.int64)
    return Watch(surprise=np.zeros(2), level=np.ones(2), threshold=np.full(2, 1e9), calm=calm)


@tight
def has_changed(watch: Watch, ring: Ring) -> bool:
    """Take in the miss of the ring's last row. On a change, `began` moves."""
    rows, age = ring.rows, ring.rows - watch.began
    miss, share = ring.misses[slot_of(ring, rows - 1)], 1 / min(rows + PRIOR_ROWS, MEMORY)
    if rows > LAG:
        near = abs(miss - ring.misses[slot_of(ring, rows - 2)])
        far = abs(miss - ring.misses[slot_of(ring, rows - LAG)])
        watch.burstiness += ((near < far) - (near > far) - watch.burstiness) * share
    caution = 1 + CAUTION * max(watch.burstiness - CHANCE_BURSTINESS, 0)
    watch.usual_miss += (miss - watch.usual_miss) / min(age, USUAL_ROWS)
    for side in range(2):
        gap = miss - watch.usual_miss
        excess = gap - RISE_SLACK if side == RISE else -gap - FALL_SLACK
        surprise = max(0.0, watch.surprise[side] + excess)
        if surprise == 0 or (side == FALL and age < LEARNING_ROWS):
            surprise, watch.calm[side] = 0.0, rows
            watch.threshold[side] = (LEAST_THRESHOLD + PER_LEVEL * watch.level[side]) * caution
        watch.surprise[side] = surprise
        watch.level[side] += (surprise - watch.level[side]) * share
        if surprise > watch.threshold[side] and watch.calm[side] > watch.began:
            watch.began = min(watch.calm[side], rows - 1)
            watch.surprise[RISE] = watch.surprise[FALL] = 0
            watch.usual_miss = miss
            return True
    return False


@inline
def volatility(watch: Watch, rows: int) -> float:
    """1 on a new or bursty stream, falling the longer its rows come in random order."""
    if watch.burstiness > CHANCE_BURSTINESS:
        return 1.0
    return max(SETTLING_ROWS / (SETTLING_ROWS + rows - watch.began), LEAST_VOLATILITY)
