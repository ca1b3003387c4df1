"""Notice when the concept changes, so that rows from before it stop being rehearsed.

Two CUSUM statistics follow the model's misses, one for a rise and one for a fall. The threshold
is a multiple of their own usual level. So on a stream whose misses always come in bursts, and
whose old rows are still worth having, it stays out of reach.
"""

import numpy as np

from sdstream.native.jit import tight
from sdstream.native.state import F8, I8, State
from sdstream.rectangles.ring import Ring, slot_of

RISE, FALL = range(2)
LAG = 200


class Watch(State):
    usual_miss: float
    burstiness: float
    surprise: F8  # for a rise and a fall
    level: F8  # the mean of `surprise`
    threshold: F8
    calm: I8  # the last row at which `surprise` was zero
    began: int  # the first row of the present concept
    n_changes: int
    k: F8


def make_watch(K) -> Watch:
    return Watch(
        surprise=np.zeros(2),
        level=np.ones(2),
        threshold=np.full(2, 1e9),
        calm=np.zeros(2, np.int64),
        k=K,
    )


@tight
def has_changed(watch: Watch, ring: Ring) -> bool:
    """Take in the miss of the ring's last row. On a change, `began` moves."""
    rows = ring.rows
    miss = ring.misses[slot_of(ring, rows - 1)]
    if rows > LAG:
        near = abs(miss - ring.misses[slot_of(ring, rows - 2)])
        far = abs(miss - ring.misses[slot_of(ring, rows - LAG)])
        watch.burstiness += (np.sign(far - near) - watch.burstiness) / min(rows, watch.k[36])
    age = rows - watch.began
    watch.usual_miss += (miss - watch.usual_miss) / min(age, watch.k[34])
    for side in range(2):
        excess = miss - watch.usual_miss if side == RISE else watch.usual_miss - miss
        surprise = max(0.0, watch.surprise[side] + excess - watch.k[32 + 5 * side])
        # Misses fall anyway while a concept is new.
        if surprise == 0 or (side == FALL and age < 4_096):
            surprise, watch.calm[side] = 0.0, rows
            watch.threshold[side] = (watch.k[33] + watch.k[35] * watch.level[side]) * (
                1 + watch.k[81] * max(watch.burstiness - 0.05, 0)
            )
        watch.surprise[side] = surprise
        watch.level[side] += (surprise - watch.level[side]) / min(rows + 256, watch.k[36])
        if surprise > watch.threshold[side] and watch.calm[side] > watch.began:
            watch.began = min(watch.calm[side], rows - 1)
            watch.surprise[RISE] = watch.surprise[FALL] = 0
            watch.usual_miss = miss
            watch.n_changes += 1
            return True
    return False
