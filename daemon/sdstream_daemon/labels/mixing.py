"""Spreads labels that missed their turn among other rows, so that no class comes as a run."""

import heapq
from collections.abc import Mapping, Sequence

import numpy as np

from sdstream.inputs.batches import Floats

# Late rows may take a class to this many times its usual odds: from the first for a rare class to
# the second for one that has nearly all the rows, whose odds are less well known.
EXCESS = 1.5, 3.0
BURST = 2  # rows of a class that may come together, unless it has under this share of an even split
RARE = 0.05
RAREST = 1e-3
# The late rows of a class show how common it is at the least. This many rows are added to their
# span, so that a few that happen to be neighbours do not make it common.
SPAN_PRIOR = 100


def mix(
    in_turn: Sequence[tuple[int, int]],
    late: Mapping[int, Sequence[int]],
    usual: Floats,
    used: Floats,
) -> list[int]:
    """The order in which to learn: all the rows in turn, and as many late ones as fit among them.

    `in_turn` has each row's number and class, and `late` each class's row numbers, oldest first.
    Each class has a token bucket, which every learned row refills by a little more than the
    class's `usual` share. `used` holds the tokens that are missing, and is brought up to date.

    >>> mix([(n, 0) for n in range(900, 908)], {1: [0, 300, 600, 850]}, np.array([0.8, 0.2]),
    ...     np.zeros(2))
    [0, 300, 900, 901, 600, 902, 903, 904, 850, 905, 906, 907]
    """
    shares = usual.clip(RAREST, 1.0)
    for code, rows in late.items():
        shares[code] = max(shares[code], (len(rows) - 1) / (rows[-1] - rows[0] + SPAN_PRIOR))
    excess = np.interp(shares, (0.5, 1), EXCESS)
    refill = excess * shares / (1 + (excess - 1) * shares)
    # Time is counted in rows learned. For each class: how long a token takes, and when none lacks.
    cost, full_at = (1 / refill).tolist(), (used / refill).tolist()
    burst = np.where(shares * len(shares) < RARE, 1, BURST).tolist()
    order: list[int] = []
    taken = dict.fromkeys(late, 0)

    def learn(row: int, code: int) -> None:
        now = len(order)
        full_at[code] = min(
            max(full_at[code], now) + cost[code], now + 2 * burst[code] * cost[code]
        )
        order.append(row)

    def ready_at(code: int) -> float:
        return float(full_at[code] - (burst[code] - 1) * cost[code])

    queue = sorted((ready_at(code), code) for code in late)

    def admit() -> None:
        while queue and queue[0][0] <= len(order):
            _, code = heapq.heappop(queue)
            if ready_at(code) <= len(order):  # rows in turn may have taken the token meanwhile
                learn(late[code][taken[code]], code)
                taken[code] += 1
            if taken[code] < len(late[code]):
                heapq.heappush(queue, (ready_at(code), code))

    admit()
    for row, code in in_turn:
        learn(row, code)
        admit()
    used[:] = (refill * [at - len(order) for at in full_at]).clip(0)
    return order
