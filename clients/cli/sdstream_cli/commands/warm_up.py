"""`sdstream warm-up`: compile the kernels ahead of time."""

import time

import click


@click.command()
@click.argument("kinds", nargs=-1)
def command(kinds: tuple[str, ...]) -> None:
    """Compile the kernels of these KINDS of model, or of all, and keep them in the cache.

    The cache is $NUMBA_CACHE_DIR, or else ~/.cache/sdstream.
    """
    from sdstream import warm_up

    started = time.perf_counter()
    warm_up(*kinds)
    click.echo(f"The kernels are ready, after {time.perf_counter() - started:.0f} s.")
