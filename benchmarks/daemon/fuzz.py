"""Coverage-guided runs of the request decoder and the model-file reader. Needs the `fuzz` extra.

Whatever either accepts is then used, since a kernel checks no bounds.
"""

import hashlib
import random
import re
import subprocess
import sys
from contextlib import suppress
from pathlib import Path
from types import FunctionType

import msgpack

import sdstream
from sdstream.protocol import codec, errors
from sdstream.protocol.operations import LabelledRows, Predict, PredictMany, form_of
from sdstream.protocol.request import check_version
from sdstream_daemon.fronts.zeromq import find_seq
from tests.daemon.malformed import VALID

RUNS = 100_000
HEADER_BYTES, CHECKSUM_BYTES = 12, 32
EDGES = [0, 1, -1, 255, 2**15, 2**31 - 1, -(2**31), 2**62, float("nan"), 1e300, None, "", [], {}]
ROWS = [{"a": i % 7, "b": "xyz"[i % 3]} for i in range(40)]
LABELS = [i % 3 for i in range(40)]


def requests():
    """The seeds and the target for the decoder."""
    model = sdstream.create("sd", size="small", seed=1)
    model.learn_many(ROWS, LABELS)

    def target(data):
        with suppress(errors.BadRequestError, errors.VersionError, sdstream.InputError):
            find_seq(data)
            check_version(message := codec.decode_request(data))
            request = form_of(message).read(message)
            if isinstance(request, LabelledRows | PredictMany):
                model.answer_batch(request.X)
            elif isinstance(request, Predict):
                model.predict_one(request.x)

    envelope = {"v": 1, "seq": 1, "client": b"c"}
    return [msgpack.packb(envelope | {"op": op} | fields) for op, fields in VALID.items()], target


def model_files():
    """The same for the reader. The checksum is made to match, or nothing would get past it."""
    seeds = []
    for kind in sdstream.KINDS:
        with suppress(sdstream.InputError):  # a kind that needs settings
            model = sdstream.create(kind, seed=1, **({"size": "small"} if kind == "sd" else {}))
            model.learn_many(ROWS * 3, LABELS * 3)
            seeds.append(model.to_bytes()[:-CHECKSUM_BYTES])

    def target(data):
        with suppress(sdstream.ModelFileError, sdstream.InputError):
            model = sdstream.loads(data + hashlib.sha256(data).digest())
            if hasattr(model, "explain_one"):
                model.explain_one(ROWS[0])
            model.predict_then_learn_many(ROWS, LABELS)

    return seeds, target


TARGETS = {"requests": requests, "model_files": model_files}


def places(value):
    """Each container in a decoded message, with each of its keys."""
    keys = value if type(value) is dict else range(len(value)) if type(value) is list else ()
    for key in keys:
        yield value, key
        yield from places(value[key])


def change_a_field(data, seed):
    """Most of a model file is arrays, so changes of random bytes seldom reach its small fields."""
    chance, start = random.Random(seed), HEADER_BYTES * data.startswith(b"sdstream")
    whole = msgpack.unpackb(data[start:], strict_map_key=False)
    parent, key = chance.choice(list(places(whole)))
    if type(old := parent[key]) is bytes and old:
        at = chance.randrange(min(len(old), 4 ** chance.randint(1, 9)))
        parent[key] = old[:at] + bytes([chance.choice([0, 1, 64, 127, 128, 255])]) + old[at + 1 :]
    else:
        parent[key] = chance.choice([*EDGES, old + 1, old * 2] if type(old) is int else EDGES)
    return data[:start] + msgpack.packb(whole)


def fuzz(name, folder, runs=RUNS):
    import atheris

    seeds, target = TARGETS[name]()
    # numba cannot compile instrumented code, so this comes after the kernels are ready.
    sdstream.warm_up()
    modules = [m for name, m in sys.modules.items() if name.startswith("sdstream")]
    found = [value for module in modules for value in vars(module).values()]
    found += [value for cls in found if isinstance(cls, type) for value in vars(cls).values()]
    functions = (getattr(value, "__func__", value) for value in found)
    for function in {f for f in functions if isinstance(f, FunctionType)}:
        if function.__module__.startswith("sdstream"):
            atheris.instrument_func(function)
    corpus = Path(folder, name)
    corpus.mkdir(parents=True, exist_ok=True)
    for number, seed in enumerate(seeds):
        target(seed)
        (corpus / str(number)).write_bytes(seed)
    flags = [f"-runs={runs}", "-seed=1", "-timeout=60", f"-artifact_prefix={folder}/"]

    def mutate(data, most, seed):
        if seed % 2:
            with suppress(ValueError, TypeError, IndexError, OverflowError):
                return change_a_field(data, seed)[:most]
        return atheris.Mutate(data, most)

    atheris.Setup([name, str(corpus), *flags], target, custom_mutator=mutate)
    atheris.Fuzz()


def report(folder, scaled):
    edges, runs = [], scaled(RUNS)
    for name in TARGETS:
        command = [sys.executable, "-m", __name__, name, str(folder), str(runs)]
        done = subprocess.run(command, capture_output=True, text=True, errors="replace")
        if done.returncode:
            raise RuntimeError(done.stderr[-4000:])
        edges.append(re.findall(r"cov: (\d+)", done.stderr)[-1])
    return (
        f"Atheris ran {runs:,} inputs through the request decoder ({edges[0]} edges covered) and "
        f"as many through the model-file reader ({edges[1]} edges), with matching checksums. What "
        "either accepted was then used. Nothing crashed, hung or raised an unexpected error."
    )


if __name__ == "__main__":
    fuzz(*sys.argv[1:])
