"""Reads users' files: bytes (`storage`), records (`formats`), then rows (`datafile`)."""
