"""The Dockerfile, Compose and Kubernetes files, as far as they can be checked with no engine and no cluster."""

import json
import re
import tomllib

import pytest
import yaml
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

from hipserve.cli.serve import settings_from_variables
from hipserve.settings import Settings
from tests.deploy.support import DOCKER, ROOT, call, tool
from tests.service.support import Server


def test_the_dockerfile_passes_hadolint():
    assert call(tool("hadolint"), "--failure-threshold=style", DOCKER / "Dockerfile").stdout == ""


def test_the_lock_covers_what_the_images_install():
    lines = [line.split("==") for line in (DOCKER / "constraints.txt").read_text().splitlines() if line[0] != "#"]
    pins, project = dict(lines), tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    extras = project["optional-dependencies"]
    for requirement in map(Requirement, project["dependencies"] + extras["rocm"] + extras["cuda"]):
        assert pins[canonicalize_name(requirement.name)] in requirement.specifier
    assert "torch" not in pins


@pytest.mark.parametrize("flavor", ["rocm", "cuda", "cpu"])
def test_compose(flavor):
    files = [f"--file={DOCKER}/compose.yaml", *[f"--file={DOCKER}/compose.{flavor}.yaml"] * (flavor != "rocm")]
    command = tool("docker-compose"), *files, "config", "--format=json"
    services = json.loads(call(*command, env={"HIPSERVE_TOKEN": "job:secret"}).stdout)["services"]
    ours = services["hipserve"]
    assert ours["build"].get("args", {"FLAVOR": "rocm"})["FLAVOR"] == flavor and ours["image"] == f"hipserve:{flavor}"
    assert ("devices" in ours, "gpus" in ours) == (flavor == "rocm", flavor == "cuda")
    for service in services.values():
        assert {port["host_ip"] for port in service["ports"]} == {"127.0.0.1"}
        assert all((DOCKER / mount["source"]).exists() for mount in service["volumes"] if mount["type"] == "bind")
    assert "HIPSERVE_TOKEN" in call(*command, status=1).stderr


@pytest.fixture(scope="module")
def manifests():
    return call(tool("kustomize"), "build", DOCKER / "kubernetes").stdout


def test_kubernetes_accepts_every_field(manifests, tmp_path):
    (tmp_path / "all.yaml").write_text(manifests)
    report = call(tool("kubernetes-validate"), "--strict", tmp_path / "all.yaml").stdout
    assert report.count("passed") == len(list(yaml.safe_load_all(manifests))) == 5


def test_the_pod_suits_the_service(manifests, tmp_path, monkeypatch):
    objects = {(each["kind"], each["metadata"]["name"]): each.get("spec") for each in yaml.safe_load_all(manifests)}
    replicas = objects["StatefulSet", "hipserve"]
    stable, pod = objects["Service", replicas["serviceName"]], replicas["template"]["spec"]
    (container,) = pod["containers"]
    assert stable["clusterIP"] == "None" and stable["selector"] == replicas["template"]["metadata"]["labels"]
    assert container["resources"]["limits"]["amd.com/gpu"] == 1 and pod["enableServiceLinks"] is False
    pause = int(container["lifecycle"]["preStop"]["exec"]["command"][-1])
    assert pod["terminationGracePeriodSeconds"] > pause + Settings().shutdown_timeout

    image = dict(re.findall(r"(HIPSERVE_\w+)=(\S+)", (DOCKER / "Dockerfile").read_text()))
    variables = image | {each["name"]: each.get("value", "job:secret") for each in container["env"]}
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    settings = settings_from_variables()
    assert settings.port == container["ports"][0]["containerPort"] and settings.token
    assert str(settings.cache_dir.parent) in [mount["mountPath"] for mount in container["volumeMounts"]]
    with Server(tmp_path, "--host=127.0.0.1", env=variables) as server:  # probes carry no token
        for probe in ("startupProbe", "readinessProbe", "livenessProbe"):
            assert server.http.get(container[probe]["httpGet"]["path"]).status_code == 200
