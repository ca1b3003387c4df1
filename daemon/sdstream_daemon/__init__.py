"""The server. A write is: validate, commit, apply, reply. `docs/operations.md` is its manual."""
