"""`sdstream serve`: every option can also come from the environment or from one TOML file."""

import re
import tomllib
from collections.abc import Callable
from pathlib import Path
from typing import Any

import click

from sdstream.protocol.addresses import default_state_dir
from sdstream_cli.failures import FAILED, Failure
from sdstream_cli.files.options import DEFAULT_SEED, MODELLING, FileOptions
from sdstream_cli.settings import read_settings, typed_label

PATH = click.Path(path_type=Path)


def _option(flag: str, help: str, **details: Any) -> Callable[[Any], Any]:
    variable = "SDSTREAM_" + flag.removeprefix("--").replace("-", "_").upper()
    return click.option(flag, envvar=variable, help=help, show_default=True, **details)


def _read_config(ctx: click.Context, param: click.Parameter, path: Path | None) -> None:
    """The file gives the defaults, so the environment and the flags come before it."""
    if path is None:
        return
    try:
        table = tomllib.loads(path.read_text("utf-8-sig"))
    except (OSError, ValueError) as error:
        raise click.BadParameter(f"{path}: {error}") from None
    options = {option.name: option for option in ctx.command.params if option is not param}
    ctx.default_map = {}
    for key, value in table.items():
        if not (option := options.get(name := key.replace("-", "_"))):
            raise click.BadParameter(f"{path}: {key!r} is not an option of `sdstream serve`")
        if name == "set" and isinstance(value, dict):
            ctx.meta["settings"] = value
        elif name == "default_label":  # TOML has types, so a quoted "0" stays text
            ctx.meta["default_label"] = value
        else:
            values = [str(item) for item in (value if isinstance(value, list) else [value])]
            if option.type is PATH:
                values = [str(path.parent / Path(item).expanduser()) for item in values]
            if not option.multiple and len(values) != 1:
                raise click.BadParameter(f"{path}: {key!r} takes one value")
            ctx.default_map[name] = values if option.multiple else values[0]


def _duration(text: Any) -> float:
    from sdstream.protocol.values import read_duration

    return read_duration(text)


def _columns(ctx: click.Context, param: click.Parameter, given: tuple[str, ...]) -> tuple[str, ...]:
    return tuple(name.strip() for names in given for name in names.split(",") if name.strip())


class _Columns(click.types.StringParamType):
    name = "columns"
    envvar_list_splitter = ","  # a column's name may hold spaces


def _shard(text: str) -> tuple[int, int]:
    match = re.fullmatch(r"(\d+)/(\d+)", text)
    if not match or int(match[1]) >= int(match[2]):
        raise ValueError(f"{text!r} is not INDEX/COUNT, with an index from 0 to COUNT - 1")
    return int(match[1]), int(match[2])


def _address(text: str) -> tuple[str, int]:
    host, _, port = text.rpartition(":")
    if not port.isdecimal() or int(port) > 65535:
        raise ValueError(f"{text!r} is not PORT or HOST:PORT")
    return host.strip("[]") or "127.0.0.1", int(port)


def _mode(text: str) -> int:
    if not re.fullmatch(r"0?[0-7]{3}", text):
        raise ValueError(f"{text!r} is not a file mode such as 660")
    return int(text, 8)


DURATION: dict[str, Any] = {"type": _duration, "metavar": "DURATION"}
COLUMNS: dict[str, Any] = {"type": _Columns(), "multiple": True, "callback": _columns}
ADDRESS: dict[str, Any] = {"type": _address, "metavar": "[HOST:]PORT"}


@click.command()
@_option(
    "--config",
    "A TOML file that holds any of these options.",
    type=PATH,
    is_eager=True,
    expose_value=False,
    callback=_read_config,
)
@_option(
    "--bind",
    "ipc://PATH or tcp://HOST:PORT; may be repeated.  [default: a socket for this user only]",
    multiple=True,
    metavar="ENDPOINT",
)
@_option("--state-dir", "Where the models are kept.  [default: ~/.local/state/sdstream]", type=PATH)
@_option("--socket-mode", "The mode of ipc sockets.", type=_mode, default="600", metavar="MODE")
@_option("--kind", "The kind of models made by their first write.", default="sd", metavar="KIND")
@_option("--seed", "Their seed.", type=click.IntRange(0), default=DEFAULT_SEED, metavar="N")
@_option("--set", "A setting of theirs, such as size=small.", multiple=True, metavar="NAME=VALUE")
@_option("--categorical", "Their columns whose numbers are only codes.", **COLUMNS)
@_option("--entities", "Their columns of ids, such as card,shop: keep their history.", **COLUMNS)
@_option("--time", "Their column that says when each event happened.", metavar="COLUMN")
@_option("--label-delay", "How late a backfill's labels reach that history.", metavar="SPAN")
@_option("--all-kinds", "Compile every kind of model before serving.", is_flag=True)
@_option("--retention", "How long their rows wait for a label.", default="120d", **DURATION)
@_option("--label-after", "Learn each of their rows at this age.", **DURATION)
@_option("--default-label", "The label of a row that has none by then.", metavar="LABEL")
@_option(
    "--default-label-from",
    "Or give such a row its own prediction as its label.",
    type=click.Choice(["prediction"]),
)
@_option("--max-models", "Refuse more.", type=click.IntRange(1), default=10_000, metavar="N")
@_option("--snapshot-every", "Save a changed model this often.", default="5m", **DURATION)
@_option(
    "--snapshot-rows",
    "Save it after this many rows, too.",
    type=click.IntRange(1),
    default=250_000,
    metavar="N",
)
@_option("--keep-snapshots", "Keep daily snapshots this long.", default="7d", **DURATION)
@_option("--key", "The daemon's secret key, from `sdstream keygen`.", type=PATH)
@_option("--allow-read", "A client's public key, or a folder of them.", type=PATH, multiple=True)
@_option("--allow-write", "The same, for clients that may write.", type=PATH, multiple=True)
@_option("--http", "Also serve HTTP and JSON here.", **ADDRESS)
@_option("--http-read-token", "A file of read-only tokens, one a line.", type=PATH, multiple=True)
@_option(
    "--http-write-token",
    "The same, for tokens that may write.  [default: http-token in the state directory]",
    type=PATH,
    multiple=True,
)
@_option("--http-cert", "A PEM file with the certificate chain for TLS.", type=PATH)
@_option("--http-key", "A PEM file with its key, if that is not in the same file.", type=PATH)
@_option(
    "--http-behind-proxy", "A proxy provides TLS, so allow HTTP beyond loopback.", is_flag=True
)
@_option("--metrics", "Serve Prometheus metrics here.", **ADDRESS)
@_option("--shard", "Hold only this share of the names.", type=_shard, default="0/1", metavar="I/N")
@_option("--follow", "Be a read-only replica of this writer.", metavar="ENDPOINT")
@_option("--follow-key", "The writer's public key, if it is not --key's.", type=PATH)
@_option("--follow-every", "How often to look for changes.", default="1s", **DURATION)
def command(**options: Any) -> None:
    """Run the daemon until SIGTERM or Ctrl-C.

    An option such as --state-dir can also be given as SDSTREAM_STATE_DIR, or as state-dir in the
    --config file.
    """
    from sdstream.protocol.policy import Policy
    from sdstream.protocol.request import POLICY_FIELDS, read_policy
    from sdstream_daemon.faults import StartError
    from sdstream_daemon.main import serve
    from sdstream_daemon.settings import Settings

    from_file = click.get_current_context().meta
    policy = {name: options.pop(name) for name in POLICY_FIELDS if name in options}
    typed = policy["default_label"]
    policy["default_label"] = (
        from_file.get("default_label") if typed is None else typed_label(typed)
    )
    columns = FileOptions(**{name: options.pop(name) for name in MODELLING}).settings()
    options["model_settings"] = (
        from_file.get("settings", {}) | columns | read_settings(options.pop("set"))
    )
    options["state_dir"] = options["state_dir"] or default_state_dir()
    try:
        serve(Settings(**options, policy=Policy().changed(read_policy(policy))))
    except StartError as error:
        raise Failure(str(error), FAILED) from None
