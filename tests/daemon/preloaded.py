"""What the fork server of `ForkedDaemon` loads once, so that each daemon need not."""

import sdstream
import sdstream_cli.main  # noqa: F401
import sdstream_daemon.main  # noqa: F401
from sdstream_daemon.labels import fairness

sdstream.warm_up("sd", "knn")
fairness.warm_up()
