from tests.labels import crashes


def test_kills_under_load_lose_no_row_or_correction_and_double_none(tmp_path):
    figures = crashes.run(tmp_path, kills=4)
    assert figures["acknowledged"] > 0
    assert (figures["lost"], figures["doubled"]) == (0, 0)
    assert figures["equal"]
    assert figures["equal_events"]
