import re

from tests.cli.manual import rerun


def openings(text):
    """Each command with the first word that it prints; the figures vary from run to run."""
    return re.findall(r"^\$ (.*)\n(?!\$) *([A-Za-z]*)", text, re.M)


def test_the_examples_of_the_manual_run_and_print_what_it_shows(tmp_path):
    for page, text in rerun(tmp_path).items():
        assert openings(text) == openings(page.read_text()) != []
    assert (tmp_path / "regions.png").stat().st_size
