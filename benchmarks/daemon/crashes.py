"""kill -9 while several clients write."""

from tests.labels import crashes


def report(folder, scaled):
    f = crashes.run(folder, kills=scaled(200))
    alone, events = (
        "equalled" if f[name] else "DIFFERED FROM" for name in ("equal", "equal_events")
    )
    return (
        f"{f['kills']} `kill -9`s, {f['torn']} of them while a snapshot's file was half made, with "
        f"{2 + crashes.N_SHARING} clients writing. Of {f['acknowledged']:,} acknowledged rows and "
        f"{f['corrections']:,} corrections, {f['lost']} were lost and {f['doubled']} doubled. The "
        f"model with one writer {alone} an in-process one, to the bit, and the one with entities "
        f"and corrections {events} one that was never killed."
    )
