import re

import pytest

from tests.cli.manual import rerun

# These differ from run to run: spans of time, sizes, speeds, and the dates and ids of this run.
VOLATILE = re.compile(
    r"[\d.,]+ (µs|ms|s|min|kB|MB)\b|(?<=rows a second)[ \d,]+|\d{4}-\d\d-\d\d \d\d:\d\d:\d\d [A-Z]+"
    r"|(?<=revision) .*|(?<=rollback )\S+ \d+$",
    re.M,
)
FIGURE = re.compile(r"(?<![\w.-])[+-]?\d+(?:,\d{3})*(?:\.\d+)?(?:e-?\d+)?")


def words_and_figures(page):
    shown = VOLATILE.sub("~", "".join(re.findall(r"(?ms)^```console\n(.*?)^```", page)))
    lines = [" ".join(line.split()) for line in re.sub("#+", "#", shown).splitlines()]
    figures = [float(figure.replace(",", "")) for figure in FIGURE.findall(shown)]
    return [FIGURE.sub("0", line) for line in lines], figures


def assert_alike(page, other):
    (words, figures), (other_words, other_figures) = map(words_and_figures, (page, other))
    assert words == other_words != []
    assert figures == pytest.approx(other_figures, rel=0.02, abs=0.005)


def test_the_examples_of_the_manual_run_and_print_what_it_shows(tmp_path):
    """After a change to the model or the output, `python -m tests.cli.manual` rewrites them."""
    for page, text in rerun(tmp_path).items():
        assert_alike(text, page.read_text())
    assert (tmp_path / "regions.png").stat().st_size


def test_that_comparison_passes_over_only_what_differs_from_run_to_run():
    page = "```console\n$ sdstream learn\nTaught 1,000 rows in 0.5 s. AUC 0.95\n```"
    assert_alike(page, page.replace("0.5 s", "12.5 s"))
    for wrong in (("1,000", "1,100"), ("0.95", "0.85"), ("rows", "files")):
        with pytest.raises(AssertionError):
            assert_alike(page, page.replace(*wrong))
