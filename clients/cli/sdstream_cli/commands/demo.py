"""`sdstream demo`: a real daemon catches fraud in made-up orders, in a folder that then goes."""

from __future__ import annotations

import csv
import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import chain
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from sdstream_cli import orders
from sdstream_cli.failures import FAILED, Failure

if TYPE_CHECKING:
    from sdstream_client import Client

Order = dict[str, Any]

WEEK = 7  # days, which is also how long a label takes
WEEKS = 8
THRESHOLD = 0.5
TIMED_ROWS = 1_000
FIELDS = "time", "card", "shop", "amount"
SETTINGS = {"entities": ["card", "shop"], "time": "time", "seed": 1}

INTRODUCTION = f"""
{WEEKS} weeks of made-up orders, from {orders.CARDS:,} cards at {orders.SHOPS:,} shops. The daemon \
gets only each order's
time, card, shop and amount, and answers at once. It hears which were fraud a week later.
"""
NEXT_STEPS = """
To run your own daemon:

    {program} serve

and to call it from Python:

    from sdstream_client import Client

    with Client() as client:
        client.create_model(settings={{"entities": ["card", "shop"]}})
        client.predict_proba_one({{"card": "c17", "shop": "s4", "amount": 12.5}}, id="order-1")
        client.label("order-1", False)

To backtest a file of yours:

    {program} evaluate FILE --target COLUMN --time COLUMN --entities A,B --delay 7d"""


@click.command()
@click.option(
    "--save",
    type=click.Path(dir_okay=False, path_type=Path),
    help="Only write the orders to this new CSV file.",
)
def command(save: Path | None) -> None:
    """Start a daemon, send it orders whose labels come a week late, and show the fraud caught."""
    days = list(orders.make_orders(WEEKS * WEEK))
    if save:
        with save.open("x", newline="") as file:
            writer = csv.DictWriter(file, list(days[0][0]))
            writer.writeheader()
            writer.writerows(chain.from_iterable(days))
        return
    with _daemon() as client:
        client.create_model(settings=SETTINGS)
        click.echo(INTRODUCTION)
        _show_reasons(client, _stream(client, days))
        _ask(client, days[-1][-TIMED_ROWS:])
    program = "sdstream" if sys.argv[0].endswith(".py") else sys.argv[0]
    click.echo(NEXT_STEPS.format(program=program))


@contextmanager
def _daemon() -> Iterator[Client]:
    from sdstream_client import Client, NoDaemonError, ReplyTimeoutError

    with tempfile.TemporaryDirectory(prefix="sdstream-") as folder:
        endpoint = f"ipc://{folder}/socket"
        serve = ["serve", "--bind", endpoint, "--state-dir", f"{folder}/state"]
        click.echo(
            "Starting a daemon. The very first start compiles its kernels, in about a minute."
        )
        # The settings of the user's own daemon are not for this one.
        plain = {name: v for name, v in os.environ.items() if not name.startswith("SDSTREAM_")}
        log, program = Path(folder, "log"), [sys.executable, "-m", "sdstream_cli", *serve]
        with log.open("w") as file, subprocess.Popen(program, env=plain, stderr=file) as daemon:
            try:
                while True:
                    try:
                        Client(endpoint, timeout=0.5).hello()
                        break
                    except (NoDaemonError, ReplyTimeoutError):
                        if daemon.poll() is not None:
                            message = f"the daemon did not start:\n{log.read_text()}"
                            raise Failure(message, FAILED) from None
                with Client(endpoint) as client:
                    yield client
            finally:
                daemon.terminate()


def _fields(day: list[Order]) -> list[Order]:
    return [{name: order[name] for name in FIELDS} for order in day]


def _stream(client: Client, days: list[list[Order]]) -> list[Order]:
    """Returns the last week's frauds that were flagged."""
    click.echo("week  orders  frauds  flagged  frauds caught  flags that were right")
    caught: list[Order] = []
    for week in range(WEEKS):
        sent, flagged = [], []
        for day in range(week * WEEK, (week + 1) * WEEK):
            if day > WEEK:  # all of that day's orders are now at least a week old
                late = days[day - WEEK - 1]
                client.label_many(
                    [order["id"] for order in late], [order["fraud"] for order in late]
                )
            ids = [order["id"] for order in days[day]]
            classes, proba = client.predict_batch(_fields(days[day]), ids=ids)
            if True in classes:
                risks = proba[:, classes.index(True)]
                flagged += [o for o, risk in zip(days[day], risks, strict=True) if risk > THRESHOLD]
            sent += days[day]
        frauds = sum(order["fraud"] for order in sent)
        caught = [order for order in flagged if order["fraud"]]
        line = f"{week + 1:>4}  {len(sent):>6,}  {frauds:>6,}  {len(flagged):>7,}"
        if flagged:
            line += f"  {len(caught) / frauds:>13.0%}  {len(caught) / len(flagged):>21.0%}"
        click.echo(line if week else f"{line}  no label has come yet")
    return caught


def _show_reasons(client: Client, caught: list[Order]) -> None:
    """Of the dearest fraud and of the cheapest, as they were recorded with the answers."""
    from sdstream.history.wording import sentence

    by_amount = sorted(caught, key=lambda order: -order["amount"])
    for order in by_amount[:1] + by_amount[-1:]:
        event = client.lookup(order["id"])
        click.echo(
            f"\n{order['id']} ({order['amount']:,.2f} with {order['card']} at {order['shop']}) "
            f"was given a risk of {event['proba'][True]:.0%}, because"
        )
        for name in [name for name, share in event["reasons"].items() if share > 0][:2]:
            value = event["x"].get(name, float("nan"))
            click.echo(f"  {sentence(name, value) or f'{name} is {order[name]}'}")


def _ask(client: Client, day: list[Order]) -> None:
    times = []
    for x in _fields(day):
        began = time.perf_counter()
        client.predict_one(x)
        times.append(time.perf_counter() - began)
    click.echo(f"\nOne prediction takes {statistics.median(times) * 1e6:.0f} µs, there and back.")
