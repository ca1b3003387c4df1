"""Where a command's model is: in the daemon, or in a file."""

from __future__ import annotations

import shlex
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from sdstream_cli.failures import Failure, listed, note
from sdstream_cli.files.options import FileOptions, code_columns

if TYPE_CHECKING:
    from sdstream.inputs.rows import Label
    from sdstream.inputs.tables import Batch, Floats
    from sdstream_cli.connection import Connection
    from sdstream_cli.files.datafile import DataFile
    from sdstream_client import Client

model_file_option = click.option(
    "--model-file",
    type=click.Path(exists=True, dir_okay=False, path_type=Path),
    help="Use this saved model, with no daemon.",
)


@dataclass(frozen=True)
class ModelSource:
    """`model` is a `Client` or an estimator, and `facts` are as from `describe()`."""

    name: str
    model: Any
    facts: dict[str, Any]
    is_served: bool = True
    exists: bool = True

    @cached_property
    def features(self) -> list[str]:
        """The columns that the model reads from a row. It makes its history features itself."""
        settings = self.facts["settings"]
        made = tuple(f"{entity}: " for entity in settings.get("entities") or ())
        names = [name for name in self.facts["feature_names"] if not str(name).startswith(made)]
        if names:
            names += [*(settings.get("entities") or ()), settings.get("time")]
        return [name for name in dict.fromkeys(names) if isinstance(name, str)]

    def knows(self, name: str) -> bool:
        """Whether the model has learned this column, or parts of it, as `tags.red` is of `tags`."""
        return name in self._names_and_stems

    @cached_property
    def _names_and_stems(self) -> set[str]:
        return {stem for name in self.features for stem in _stems(name)}

    def answer(
        self, batch: Batch, ids: list[str] | None, n_reasons: int
    ) -> tuple[list[Label], Floats, list[dict[Any, float]] | None]:
        """The classes, their probabilities and the reasons. The daemon keeps rows with `ids`."""
        if self.is_served:
            classes, proba, *more = self.model.predict_batch(batch, ids=ids, reasons=n_reasons)
            return classes, proba, more[0] if more else None
        from sdstream.explain.explanation import heaviest

        answers = self.model.answer_batch(batch, reasons=n_reasons > 0)
        if n_reasons and answers.shares is None:
            raise Failure(f"a model of kind {self.model.kind!r} gives no reasons")
        reasons = heaviest(self.model.features, answers.shares, n_reasons) if n_reasons else None
        return self.model.classes, answers.proba, reasons

    def require_learning(self) -> None:
        if not self.facts["classes"]:
            raise Failure(
                f"{self.name!r} has learned nothing yet; teach it with `sdstream learn`, "
                "or name another with --model"
            )

    def declare(self, settings: dict[str, Any]) -> None:
        """Create the daemon's model with the settings that the options give, unless it has them."""
        from sdstream.protocol.errors import ModelExistsError

        if not (option := self._first_difference(settings)):
            return
        if self.is_served:
            with suppress(ModelExistsError):
                self.model.create_model(None, settings)
                return
        raise Failure(
            f"{self.name!r} was made without {option}, and a model's settings cannot change; "
            "use a new model"
        )

    def _first_difference(self, settings: dict[str, Any]) -> str | None:
        for name, value in settings.items():
            own = self.facts["settings"].get(name)
            if name == "label_delay":
                agrees = own is not None and _delay(own) == _delay(value)
            else:
                agrees = value == own if name == "time" else set(value) <= set(own or ())
            if not agrees:
                typed = value if isinstance(value, str) else ",".join(value)
                return f"--{name.replace('_', '-')} {typed}"
        return None

    @contextmanager
    def open_file(self, path: str, options: FileOptions) -> Iterator[DataFile]:
        """Open a file so that its columns mean what they did when the model learned them."""
        from sdstream_cli.files.datafile import open_file

        own = self.facts["settings"]
        options = replace(options, model_codes=code_columns(own), model_time=own.get("time"))
        ready = None if self.is_served else self.model.warm_up
        with open_file(path, options, self.features, self.facts["classes"], ready) as data:
            if self.facts["rows_learned"] and data.rows:
                self._compare(data.name, data.features.values())
            yield data

    def _compare(self, file: str, columns: Iterable[str]) -> None:
        given = set(columns)
        absent = {name for name in self.features if given.isdisjoint(_stems(name))}
        if self.facts["feature_names"] and len(absent) == len(self.features):
            raise Failure(
                f"{file} has none of the features of {self.name!r}: "
                f"{listed(self.features or self.facts['feature_names'])}"
            )
        if absent:
            note(f"{file}: no such columns, so taken as missing: {listed(absent)}")


def _delay(delay: object) -> object:
    """A number of rows, or a span in seconds."""
    from sdstream.protocol.values import read_duration

    return str(delay) if str(delay).isdecimal() else read_duration(delay, "--label-delay")


def _stems(name: str) -> list[str]:
    parts = name.split(".")
    return [".".join(parts[:n]) for n in range(1, len(parts) + 1)]


def served(client: Client, may_be_new: bool = False) -> ModelSource:
    from sdstream.protocol.errors import UnknownModelError

    try:
        return ModelSource(client.model, client, client.stats())
    except UnknownModelError:
        if not may_be_new:
            raise
    facts = {"feature_names": [], "classes": [], "settings": {}, "rows_learned": 0}
    return ModelSource(client.model, client, facts, exists=False)


@contextmanager
def open_model(
    connection: Connection, model_file: Path | None, may_be_new: bool = False
) -> Iterator[ModelSource]:
    if model_file:
        from sdstream import load

        model = load(model_file)
        facts = model.describe() | {"feature_names": model.features}
        yield ModelSource(str(model_file), model, facts, is_served=False)
    else:
        with connection.open() as client:
            yield served(client, may_be_new)


def prepare_undo(source: ModelSource, connection: Connection) -> str:
    """Take a snapshot before changing the model. Returns the command that undoes the change."""
    if not source.exists:
        words = ["drop", source.name]
    elif source.facts["paused"]:  # its snapshots lack all that came since the pause
        words = ["resume", source.name, "--discard"]
    else:
        words = ["rollback", source.name, str(source.model.snapshot())]
    words += ["--endpoint", connection.endpoint] if connection.endpoint else []
    return f"sdstream models {shlex.join(words)}"


def note_undo(command: str | None) -> None:
    if command:
        more = " (and all else sent since the pause)" if "--discard" in command else ""
        note(f"To undo this{more}: {command}")
