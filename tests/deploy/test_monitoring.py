"""Our metrics, alerts and dashboard, under the real promtool and Prometheus."""

import json
import math
import re
from pathlib import Path

import httpx
import pytest
import yaml

from tests.deploy.support import DOCKER, ROOT, call, free_port, is_listening, running, tool
from tests.service.support import Server, eventually, random, relu

ALERTS = DOCKER / "prometheus/alerts.yml"
RULES = yaml.safe_load(ALERTS.read_text())["groups"][0]["rules"]


def exercise(server, size):
    server.client.build(relu(size)).execute({"x": random(size)})
    assert server.http.post("/v2/plans", content=b"no graph").status_code == 400


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    with Server(tmp_path_factory.mktemp("monitored")) as server:
        exercise(server, 1)
        yield server


def test_the_metrics_keep_the_conventions(server):
    done = call(tool("promtool"), "check", "metrics", input=server.http.get("/metrics").text)
    assert not done.stdout + done.stderr


def test_the_configuration_is_valid_and_each_alert_fires_when_it_should():
    checked = call(tool("promtool"), "check", "config", DOCKER / "prometheus/prometheus.yml")
    assert f"{len(RULES)} rules found" in checked.stdout
    call(tool("promtool"), "test", "rules", cases := Path(__file__).with_name("alerts_test.yml"))
    for rule in RULES:
        assert rule["alert"] in cases.read_text() and rule["alert"] in (ROOT / "docs/monitoring.md").read_text()


def test_the_alerts_read_metrics_that_exist(server):
    names = set(re.findall(r"hipserve_\w+", ALERTS.read_text()))
    assert names and [name for name in names if f"\n{name}{{" not in server.http.get("/metrics").text] == []


def test_every_query_of_the_dashboard_gives_figures(server, tmp_path):
    config, port = yaml.safe_load((DOCKER / "prometheus/prometheus.yml").read_text()), free_port()
    config["global"]["scrape_interval"], config["rule_files"] = "250ms", [str(ALERTS)]
    config["scrape_configs"][0]["static_configs"] = [{"targets": [f"127.0.0.1:{server.port}"]}]
    (tmp_path / "prometheus.yml").write_text(yaml.safe_dump(config))
    options = "--config.file=prometheus.yml", "--storage.tsdb.path=data", f"--web.listen-address=127.0.0.1:{port}"
    panels = json.loads((DOCKER / "grafana/dashboard.json").read_text())["panels"]
    queries = [target["expr"] for panel in panels for target in panel["targets"]]

    with running(tool("prometheus"), *options, cwd=tmp_path), httpx.Client(base_url=f"http://127.0.0.1:{port}") as http:

        def figures(query):
            query = query.replace("$instance", ".+").replace("$__rate_interval", "1m")
            reply = http.get("/api/v1/query", params={"query": query})
            assert reply.status_code == 200, reply.text
            return [value for each in reply.json()["data"]["result"] if math.isfinite(value := float(each["value"][1]))]

        eventually(lambda: is_listening(port) and http.get("/-/ready").status_code == 200)
        eventually(lambda: figures('up{job="hipserve"}') == [1])
        exercise(server, 2)
        eventually(lambda: figures("hipserve_errors_total") == [2])
        assert queries and [query for query in queries if not figures(query)] == []
        assert figures("ALERTS") == []
