"""Lets `python -m sdstream_cli` stand in for `sdstream`."""

from sdstream_cli.main import main

main(prog_name="sdstream")
