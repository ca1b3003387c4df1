"""A learner's part of the model file."""

from typing import Any

import numpy as np

from sdstream.modelfile import expect, expect_array
from sdstream.native.state import State, aligned
from sdstream.rectangles.job import work
from sdstream.rectangles.layout import Size, make_learner, make_room, K
from sdstream.rectangles.learner import Learner
from sdstream.rectangles.bins import Bins
from sdstream.rectangles.linear import Linear
from sdstream.rectangles.neighbours import Window
from sdstream.rectangles.job import RUNNING, POSTED
import time


def _parts(m):
    return {
        "model": m,
        "job": m.job,
        "ring": m.ring,
        "bins": m.bins,
        "linear": m.linear,
        "mix": m.mix,
        "window": m.window,
    }


def state_of(model: Learner) -> dict[str, Any]:
    while model.job.status[0] in (RUNNING, POSTED):
        work(model.job.address, np.zeros(1, np.int64), 0)
    return {
        k: {
            n: getattr(p, n)
            for n in p.fields
            if not isinstance(getattr(p, n), State)
            and n not in ("has_worker", "wants_worker", "counted")
        }
        for k, p in _parts(model).items()
    }


def restore(state, size, width, n_classes):
    model = make_learner(size, np.zeros(1, np.uint64))
    model.bins = model.job.bins = Bins()
    model.window = Window()
    for again in range(2):
        for k, p in _parts(model).items():
            for n, v in state[k].items():
                if isinstance(v, np.ndarray):
                    a = aligned(v.shape, v.dtype)
                    a[...] = v
                    v = a
                setattr(p, n, v)
        if not again:
            make_room(model, size)
    return model
