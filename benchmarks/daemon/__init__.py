"""Trials of the daemon's promises, on real processes. The tests run each in a short form."""
