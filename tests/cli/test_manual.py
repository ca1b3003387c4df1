"""The manual's examples must run, and print the words and the headline figures that it shows.

Another processor rounds differently and so grows other rectangles. That moves small counts and the
order of reasons, so those are not compared.
"""

import re
from itertools import groupby

import pytest

from tests.cli.manual import rerun

# These differ from run to run: spans of time, dates and ids, and what the daemon does by the clock.
VOLATILE = re.compile(
    r"( ?[\d.,]+ (µs|ms|s|min|kB|MB)\b)+|\d{4}-\d\d-\d\d \d\d:\d\d:\d\d [A-Z]+"
    r"|(?<=revision) .*|\d+ rows? of the log.*"
)
FIGURE = re.compile(r"(?<![\w.-])[+-]?\d+(?:,\d{3})*(?:\.\d+)?(?:e-?\d+)?")
SIGNED_SHARE = re.compile(r" [+-]\d+\.\d")  # a line of reasons or rules
COUNTS = re.compile(r"Taught|Stored|rows learned|waiting for|labelled but|\S+\.csv:")
SCORES = re.compile("accuracy|baseline|log loss|ROC AUC|average precision")


def shown_lines(page):
    shown = VOLATILE.sub(" ~", "".join(re.findall(r"(?ms)^```console\n(.*?)^```", page)))
    lines = re.sub("#+", "#", shown).splitlines()
    return [" ".join(line.split()) for line in lines if not SIGNED_SHARE.search(line)]


def words(lines):
    """A table's rows of figures count as one, since a rare row may come and go."""
    return [line for line, _ in groupby(FIGURE.sub("0", line) for line in lines)]


def figures(lines, kind):
    found = FIGURE.findall(" ".join(filter(kind.match, lines)))
    return [float(figure.replace(",", "")) for figure in found]


def assert_alike(page, other):
    lines, others = shown_lines(page), shown_lines(other)
    assert words(lines) == words(others) != []
    assert figures(lines, COUNTS) == figures(others, COUNTS)
    assert figures(lines, SCORES) == pytest.approx(figures(others, SCORES), rel=0.05)


def test_the_examples_of_the_manual_run_and_print_what_it_shows(tmp_path):
    """After a change to the model or the output, `python -m tests.cli.manual` rewrites them."""
    for page, text in rerun(tmp_path).items():
        assert_alike(text, page.read_text())
    assert (tmp_path / "regions.png").stat().st_size


def test_that_comparison_passes_over_only_what_differs_between_runs_and_machines():
    page = "```console\nTaught 1,000 rows in 0.5 s.\nROC AUC 0.95\n0.9  7\n0.99  1\na +1.5\n```"
    for alike in (("0.5 s", "1 min 2 s"), ("0.95", "0.94"), ("0.99  1\n", ""), ("a +", "b +")):
        assert_alike(page, page.replace(*alike))
    for wrong in (("1,000", "1,001"), ("0.95", "0.85"), ("rows", "files")):
        with pytest.raises(AssertionError):
            assert_alike(page, page.replace(*wrong))
