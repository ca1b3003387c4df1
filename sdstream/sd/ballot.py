"""The votes, and kernels that take each of their steps in turn."""

from collections.abc import Callable
from itertools import accumulate

from sdstream.native.jit import inline
from sdstream.native.state import opened
from sdstream.sd.core import Core, Reading, Vote
from sdstream.sd.votes.linear import Linear
from sdstream.sd.votes.neighbours import Neighbours
from sdstream.sd.votes.rectangles import Rectangles
from sdstream.sd.votes.sparse import Sparse

VOTES: tuple[type[Vote], ...] = (Neighbours, Rectangles, Linear, Sparse)

FIRST_WEIGHTS = {name: weight for vote in VOTES for name, weight in vote.first_weights.items()}
SCORES = tuple(FIRST_WEIGHTS)  # the rows of `Reading.scores`
N_SCORES = len(SCORES)

_FIRST_ROWS = list(accumulate((len(vote.first_weights) for vote in VOTES), initial=0))

Step = Callable[[Core, Reading], None]


@inline
def _nothing(core: Core, reading: Reading) -> None:
    pass


def _then(earlier: Step, place: int, step_name: str) -> Step:
    vote, row = VOTES[place], _FIRST_ROWS[place]
    step, room = vote.steps[step_name], vote.Room

    @inline
    def both(core: Core, reading: Reading) -> None:
        earlier(core, reading)
        own = opened(vote, core.votes[place])
        step(own, opened(room, reading.rooms[place]), core, reading, row)

    return both


def _in_turn(step_name: str, is_costly: bool | None = None) -> Step:
    steps: Step = _nothing
    for place, vote in enumerate(VOTES):
        if is_costly in (None, vote.is_costly):
            steps = _then(steps, place, step_name)
    return steps


score_cheaply, score_dearly = _in_turn("score", False), _in_turn("score", True)
learn_votes, share_votes = _in_turn("learn"), _in_turn("share")
