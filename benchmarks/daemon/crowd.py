"""200 clients at once, of which one never reads and one floods."""

from benchmarks.daemon.common import milliseconds
from tests.daemon.crowd import N_CLIENTS, run
from tests.daemon.measures import MB


def report(folder, scaled):
    f = run(folder, rounds=scaled(500))
    return (
        f"One client sent {f['unread']:,} batches of 2,000 rows and read nothing, and another "
        f"flooded {f['flood']:,} such writes. The other {N_CLIENTS - 2}, all sending at the same "
        f"moment, got replies to all {len(f['latencies']):,} requests, {f['refused']} of them "
        f"errors: {milliseconds(f['latencies'])}. The daemon grew from {f['before'] / MB:.0f} MB "
        f"to at most {f['peak'] / MB:.0f} MB."
    )
