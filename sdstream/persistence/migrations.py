"""How saved states reach today's form.

Two things have a version. The file's covers what all kinds of model share, and its steps are here.
A kind's covers its own part, and its steps are its class's `migrations`. A step takes the whole
state of one version and returns that of the next, so a new version is one more step in a list.
"""

from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

from sdstream.errors import ModelFileError
from sdstream.inputs.admission import LEAST_ROOM
from sdstream.inputs.units import quantities

Saved: TypeAlias = dict[str, Any]
Step: TypeAlias = Callable[[Saved], Saved]


def newest(steps: Sequence[Step]) -> int:
    return len(steps) + 1


def check_version(version: Any, steps: Sequence[Step], what: str) -> None:
    if type(version) is not int or version < 1:
        raise ModelFileError(f"the model file is inconsistent: the version of {what}")
    if version > newest(steps):
        raise ModelFileError(
            f"{what} has format version {version}, newer than this release's {newest(steps)}: "
            "upgrade sdstream"
        )


def migrated(state: Saved, version: Any, steps: Sequence[Step], what: str) -> Saved:
    check_version(version, steps, what)
    for step in steps[version - 1 :]:
        state = step(state)
    return state


def _from_file_1(state: Saved) -> Saved:
    columns = state["columns"]
    width, room, _ = columns["numbers"]
    # Amounts were categories, and stay so where any was learned: no unit is "".
    has_amounts = bool(quantities(columns["words"]))
    columns = columns | {
        "width": width,
        "room": room,
        "array_width": 0,
        "units": [(name, "") for name in columns["names"] if has_amounts],
        "words_have_units": has_amounts,
        # Stray rows could then make a model wide for good.
        "on_trial": columns["names"] if len(columns["names"]) > LEAST_ROOM else (),
        "next_review": state["rows_learned"],
    }
    if columns["on_trial"]:  # uses went uncounted, so each feature gets time to show some
        columns["uses"] = [max(uses, 1) for uses in columns["uses"]]
    return state | {"version": 1, "corrections": 0, "history": None, "columns": columns}


FILE_STEPS: tuple[Step, ...] = (_from_file_1,)
