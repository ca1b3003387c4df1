"""How a job passes between its learner and a worker, as one word that both change atomically."""

from sdstream.native.jit import inline, tight
from sdstream.native.state import I64
from sdstream.native.threads import acquire, sleep_microseconds, yield_processor

IDLE, POSTED, RUNNING, DONE = range(4)

_BUSY_TURNS = 400  # about 0.1 ms, which covers the usual gap between two jobs
PATIENCE = _BUSY_TURNS + 30  # turns that a worker waits for a model's next job: about 2 ms


@inline
def pause(turn: int) -> None:
    if turn < _BUSY_TURNS:
        yield_processor()
    else:
        sleep_microseconds(20)


@tight
def wait(status: I64) -> None:
    """Return once no thread is running the job."""
    turn = 0
    while acquire(status) == RUNNING:
        turn += 1
        pause(turn)


@tight
def is_posted_soon(status: I64, leave: I64, patience: int) -> bool:
    for turn in range(patience):
        if acquire(leave):
            break
        if acquire(status) == POSTED:
            return True
        pause(turn)
    return False
