"""What the daemon and its clients say to each other. No sockets, and no numba."""
