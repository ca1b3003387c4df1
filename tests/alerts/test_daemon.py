"""Alerts and scores through a real daemon: stats, the screens, the log and Prometheus."""

import os
import re
import shutil
import subprocess
import urllib.request
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from click.testing import CliRunner
from prometheus_client.parser import text_string_to_metric_families

from sdstream import SDClassifier
from sdstream_cli.main import main
from sdstream_client import Client
from tests.daemons import ForkedDaemon, eventually

RULES = Path(__file__).parents[2] / "prometheus"
AMOUNT = 'amount "[b]\\\x1b[2J\n'  # a name that a page, a terminal or a log could misread
DAY = 86_400


def orders(n, seed, scale=1):
    rng = np.random.default_rng(seed)
    amounts = rng.lognormal(3, 1, n)
    X = pd.DataFrame({AMOUNT: amounts * scale, "country": rng.choice(["BR", "DE", "JP"], n)})
    return X, amounts * rng.lognormal(0, 0.2, n) > 150


@pytest.fixture(scope="module")
def daemon(tmp_path_factory):
    with ForkedDaemon(
        tmp_path_factory.mktemp("daemon"), "--seed", 1, "--metrics", "127.0.0.1:0"
    ) as up:
        yield up


def page(daemon):
    url = re.findall(r"metrics at (\S+)", daemon.log())[-1]
    with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(url) as reply:
        return reply.read().decode()


def samples(daemon, name, **labels):
    families = text_string_to_metric_families(page(daemon))
    found = (sample for family in families for sample in family.samples if sample.name == name)
    return [sample for sample in found if labels.items() <= sample.labels.items()]


def screen(daemon, line):
    result = CliRunner().invoke(main, line, env={"SDSTREAM_ENDPOINT": daemon.endpoint})
    assert result.exit_code == 0, result.output
    return result.output


def promtool(*words, text=None):
    if not shutil.which("promtool") and "CI" not in os.environ:
        pytest.skip("promtool, of the package prometheus, is not installed")
    done = subprocess.run(["promtool", *words], input=text, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr


def test_an_alert_shows_everywhere_outlives_a_kill_and_clears(daemon):
    local, (broken, _) = SDClassifier(seed=1), orders(1000, 1, scale=100)
    local.learn_many(*orders(4000, 0))
    with Client(daemon.endpoint, model="shop") as client:
        client.learn_many(*orders(4000, 0))
        client.snapshot()
        assert client.stats()["alerts"] == []
        assert client.predict_proba_many(broken).equals(local.predict_proba_many(broken))
        eventually(lambda: "alert (rescaled)" in daemon.log())  # though nobody asked
        alerts = client.stats()["alerts"]
        assert [(a["kind"], a["feature"]) for a in alerts] == [
            ("rescaled", AMOUNT),
            ("flagged", None),
        ]
        assert list(alerts[0]) == ["kind", "feature", "since", "message"]
        for text in screen(daemon, "status --model shop"), screen(daemon, "top"), daemon.log():
            assert alerts[0]["message"] in text
            assert "\x1b" not in text
        assert samples(
            daemon, "sdstream_model_alert", model="shop", kind="rescaled", feature=AMOUNT
        )

        store = daemon.state_dir.iterdir
        eventually(lambda: any(b"usual size" in f.read_bytes() for f in store() if f.is_file()))
        daemon.kill()
        daemon.start()
        assert client.stats()["alerts"] == alerts
        for row in orders(1000, 2)[0].to_dict("records"):
            client.predict_one(row)
        assert client.stats()["alerts"] == []
        assert daemon.log().count("alert (rescaled):") == 1
        assert daemon.log().count("has cleared") == 2
        assert samples(daemon, "sdstream_model_alerts", model="shop")[0].value == 0
        for row in orders(200, 3)[0].to_dict("records"):
            client.predict_one(row | {"country": None})
        assert [alert["kind"] for alert in client.stats()["alerts"]] == ["missing"]


def test_an_alert_that_cleared_unasked_does_not_return_with_a_restart(daemon):
    with Client(daemon.endpoint, model="brief") as client:
        client.learn_many(*orders(2000, 0))
        client.predict_many(orders(1000, 1)[0].assign(country=None))
        assert client.stats()["alerts"]
        client.predict_many(orders(1500, 2)[0])
        eventually(lambda: not samples(daemon, "sdstream_model_alert", model="brief"))
        assert client.stats()["alerts"] == []
        daemon.kill()
        daemon.start()
        assert client.stats()["alerts"] == []


def test_events_are_watched_and_scored_once_on_their_day(daemon):
    def events(n, seed, day):
        X, y = orders(n, seed)
        X["time"] = (20_000 + day) * DAY + np.arange(n) * 10.0
        return X.assign(card=[f"c{seed}-{i // 3}" for i in range(n)]), y

    with Client(daemon.endpoint, model="events") as client:
        client.create_model(settings={"entities": ["card"], "time": "time"})
        client.learn_many(*events(3000, 0, day=0))
        (X, y), ids = events(1000, 1, day=1), [f"e{i}" for i in range(1000)]
        said = client.predict_many(X, ids=ids)
        client.predict_many(X[:500])  # plain rows lack the history's features
        assert client.stats()["alerts"] == []
        client.label_many(ids, [False] * 1000)
        client.release()
        client.label_many([id for id, is_bad in zip(ids, y, strict=True) if is_bad], y[y])
        client.release()
        day = client.stats()["days"][-1]
        assert (day["start"], day["rows"], day["positives"]) == ("2024-10-05", 1000, y.sum())
        assert day["accuracy"] == (said == y).mean()
        client.predict_many(events(1000, 2, day=2)[0].assign(country=None), ids=range(1000))
        assert [(a["kind"], a["feature"]) for a in client.stats()["alerts"]] == [
            ("missing", "country")
        ]


def test_stalled_learning_shows_everywhere(daemon):
    with Client(daemon.endpoint, model="stalled") as client:
        client.create_model(settings={"time": "time"})
        for day in range(12):
            X, y = orders(1000, day)
            X["time"] = (20_000 + day) * DAY + np.arange(1000) * 80.0
            if day == 0:
                client.learn_many(X, y)
                continue
            ids = np.arange(1000) + 1000 * day
            client.predict_many(X, ids=ids.tolist())
            client.label_many(ids[y].tolist(), y[y])
        eventually(lambda: "alert (stalled)" in daemon.log())
        (alert,) = client.stats()["alerts"]
    assert "default_label" in alert["message"]
    assert alert["message"] in screen(daemon, "status --model stalled")
    assert samples(daemon, "sdstream_model_stalled", model="stalled")[0].value == 1


def test_the_page_and_the_rules_pass_promtool(daemon):
    with Client(daemon.endpoint, model="small") as client:
        client.learn_many(*orders(300, 0))
        for _ in range(7):
            client.explain_one({AMOUNT: 5})
        with pytest.raises(LookupError):
            client.label("never-predicted", True)
    assert samples(daemon, "sdstream_model_rows_learned_total", model="small")[0].value == 300
    assert samples(daemon, "sdstream_operation_latency_seconds_count", op="explain")[0].value == 7
    promtool("check", "metrics", text=(text := page(daemon)))
    promtool("test", "rules", RULES / "rules.test.yml")
    rules, manual = (RULES / "sdstream.rules.yml"), RULES.parent / "docs" / "monitoring.md"
    for name in re.findall(r"\bsdstream_\w+", rules.read_text() + manual.read_text()):
        assert re.search(rf"\b{name}\b", text), name
    tested = (RULES / "rules.test.yml").read_text()
    assert all(name in tested for name in re.findall(r"alert: (\w+)", rules.read_text()))
