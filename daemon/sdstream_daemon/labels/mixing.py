"""Spreads labels that missed their turn among other rows, so that no class comes as a run."""

import heapq
from collections.abc import Mapping, Sequence

import numpy as np

from sdstream.inputs.batches import Floats

# Late rows may take a class to this many times its usual odds, and this many may come on top of
# that. Each goes from the first value, for a class with up to half of the rows, to the second, for
# one that has nearly all of them and so depends on the others' rows to dilute it.
EXCESS = 1.5, 3.0
BURST = 2, 8
RARE = 0.05  # of an even split: such a class's late rows come singly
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

    >>> mix([(n, 0) for n in range(90, 96)], {1: range(0, 80, 10)}, np.array([0.8, 0.2]),
    ...     np.zeros(2))
    [90, 0, 91, 10, 92, 93, 20, 94, 30, 95]
    """
    shares = usual.clip(RAREST, 1.0)
    for code, rows in late.items():
        shares[code] = max(shares[code], (len(rows) - 1) / (rows[-1] - rows[0] + SPAN_PRIOR))
    excess = np.interp(shares, (0.5, 1), EXCESS)
    refill = excess * shares / (1 + (excess - 1) * shares)
    burst = np.where(shares * len(shares) < RARE, 1, np.interp(shares, (0.5, 1), BURST)).tolist()
    # Time is counted in rows learned. For each class: how long a token takes, and when none lacks.
    cost, full_at, now = (1 / refill).tolist(), (used / refill).tolist(), 0
    taken = dict.fromkeys(late, 0)

    def spend(code: int) -> None:
        nonlocal now
        latest = now + (burst[code] + 1) * cost[code]  # a real run in turn is not held against it
        full_at[code] = min(max(full_at[code], now) + cost[code], latest)
        now += 1

    def ready_at(code: int) -> float:
        return float(full_at[code] - (burst[code] - 1) * cost[code])

    queue = sorted((ready_at(code), code) for code in late)

    def admit() -> None:
        while queue and queue[0][0] <= now:
            _, code = heapq.heappop(queue)
            if ready_at(code) <= now:  # rows in turn may have taken the token meanwhile
                spend(code)
                taken[code] += 1
            if taken[code] < len(late[code]):
                heapq.heappush(queue, (ready_at(code), code))

    admit()
    for _, code in in_turn:
        spend(code)
        admit()
    used[:] = (refill * [at - now for at in full_at]).clip(0)
    return _interleave([[row for row, _ in in_turn], *(late[c][:n] for c, n in taken.items())])


def _interleave(runs: Sequence[Sequence[int]]) -> list[int]:
    """Merge runs so that each keeps its order and is spread evenly."""
    places = [((i + 0.5) / len(run), row) for run in runs for i, row in enumerate(run)]
    return [row for _, row in sorted(places)]
