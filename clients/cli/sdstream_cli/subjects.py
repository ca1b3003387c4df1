"""The model that a command is about: one in the daemon, or one in a file."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from sdstream_cli.failures import Failure, listed, note
from sdstream_cli.files.options import FileOptions

if TYPE_CHECKING:
    from sdstream_cli.connection import Connection
    from sdstream_cli.files.datafile import DataFile
    from sdstream_client import Client

model_file_option = click.option(
    "--model-file",
    type=click.Path(exists=True, dir_okay=False, path_type=Path),
    help="Use this saved model, with no daemon.",
)


@dataclass(frozen=True)
class Subject:
    """`model` is a `Client` or an estimator, and `facts` are as from `describe()`."""

    name: str
    model: Any
    facts: dict[str, Any]

    @cached_property
    def features(self) -> list[str]:
        return [name for name in self.facts["feature_names"] if isinstance(name, str)]

    @contextmanager
    def open_file(self, path: str, options: FileOptions) -> Iterator[DataFile]:
        """Open a file so that its columns mean what they did when the model learned them."""
        from sdstream_cli.files.datafile import open_file

        with open_file(path, options, self.features, self.facts["classes"]) as data:
            if self.facts["rows_learned"]:
                self._compare(data)
            yield data

    def require_learning(self) -> None:
        if not self.facts["classes"]:
            raise Failure(
                f"{self.name!r} has learned nothing yet; teach it with `sdstream learn`, "
                "or name another with --model"
            )

    def undeclared(self, data: DataFile) -> list[str]:
        """The `--categorical` columns that the model takes as numbers."""
        declared = self.facts["settings"].get("categorical", ())
        return [name for name in data.settings().get("categorical", ()) if name not in declared]

    def declare(self, data: DataFile) -> None:
        """Create the daemon's model now, if the file needs it to have settings."""
        from sdstream.protocol.errors import ModelExistsError

        if self.undeclared(data):
            try:
                self.model.create_model(None, data.settings())
            except ModelExistsError:
                raise Failure(
                    f"{self.name!r} was made without --categorical "
                    f"{listed(self.undeclared(data))}; give that option to `sdstream models create`"
                ) from None

    def _compare(self, data: DataFile) -> None:
        if undeclared := self.undeclared(data):
            raise Failure(
                f"{self.name!r} has learned {listed(undeclared)} without --categorical; "
                "a column cannot change its meaning, so use a new model"
            )
        given, known = set(data.features.values()), set(self.features)
        if data.rows and self.facts["feature_names"] and not given & known:
            raise Failure(
                f"{data.name} has none of the features of {self.name!r}: "
                f"{listed(self.facts['feature_names'])}"
            )
        if data.rows and known - given:
            note(f"{data.name}: no such columns, so taken as missing: {listed(known - given)}")


def served(client: Client, may_be_new: bool = False) -> Subject:
    from sdstream.protocol.errors import UnknownModelError

    try:
        facts = client.stats()
    except UnknownModelError:
        if not may_be_new:
            raise
        facts = {"feature_names": [], "classes": [], "settings": {}, "rows_learned": 0}
    return Subject(client.model, client, facts)


@contextmanager
def open_subject(
    connection: Connection, model_file: Path | None, may_be_new: bool = False
) -> Iterator[Subject]:
    if model_file:
        from sdstream import load

        model = load(model_file)
        yield Subject(str(model_file), model, model.describe() | {"feature_names": model.features})
    else:
        with connection.open() as client:
            yield served(client, may_be_new)
