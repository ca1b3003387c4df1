"""Many requests that are wrong by construction."""

from tests.daemon.malformed import run


def report(folder, scaled):
    codes, unchanged = run(folder, scaled(100_000))
    return (
        f"{codes.total():,} malformed or out-of-range requests each got an error, with "
        f"{len(codes)} different codes and never `internal`. The database and the model were "
        f"{'unchanged' if unchanged else 'CHANGED'}."
    )
