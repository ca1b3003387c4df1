"""`sdstream warm-up`: compile the kernels ahead of time."""

import time

import click


@click.command()
@click.argument("kinds", nargs=-1)
def command(kinds: tuple[str, ...]) -> None:
    """Compile the kernels of the daemon and of these KINDS of model, or of all kinds.

    They are kept in $NUMBA_CACHE_DIR, or else ~/.cache/sdstream.
    """
    from sdstream import warm_up
    from sdstream_daemon.labels import fairness

    started = time.perf_counter()
    warm_up(*kinds)
    fairness.warm_up()
    click.echo(f"The kernels are ready, after {time.perf_counter() - started:.0f} s.")
