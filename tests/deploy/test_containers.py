"""The container files can't be started in a test, so they are held against the real CLI."""

import json
import re
import tomllib
from pathlib import Path

import kubernetes_validate
import pytest
import yaml

from stretto.deploy.cli import parse
from stretto.deploy.config.flags import settings_from_flags
from stretto.tokenizer_proc.front.api.routes import ROUTES

ROOT = Path(__file__).parents[2]
FOLDER = ROOT / "deploy" / "containers"
DOCKERFILE = (FOLDER / "Dockerfile").read_text()
MANIFESTS = ["kubernetes.yaml", "kuberay.yaml"]
OLDEST_KUBERNETES = "1.32"


def resources(name):
    return {each["kind"]: each for each in yaml.safe_load_all((FOLDER / name).read_text())}


def settings_of(*words):
    return settings_from_flags(parse(list(words))[0])


def gpus(pod):
    return pod["spec"]["containers"][0]["resources"]["limits"]["nvidia.com/gpu"]


@pytest.mark.parametrize("name", MANIFESTS)
def test_manifests_fit_the_kubernetes_schemas(name):
    found = resources(name)
    if cluster := found.pop("RayCluster", None):
        for group in [cluster["spec"]["headGroupSpec"], *cluster["spec"]["workerGroupSpecs"]]:
            pod = {"apiVersion": "v1", "kind": "Pod", **group["template"]}
            pod["metadata"]["name"] = "ray"
            kubernetes_validate.validate(pod, OLDEST_KUBERNETES, strict=True)
    for resource in found.values():
        kubernetes_validate.validate(resource, OLDEST_KUBERNETES, strict=True)


@pytest.mark.parametrize("name", MANIFESTS)
def test_manifests_agree_with_the_server_that_they_start(name):
    found = resources(name)
    pod = found["Deployment"]["spec"]["template"]
    (container,) = pod["spec"]["containers"]
    settings = settings_of("serve", *container["args"])
    assert (settings.host, settings.port) == ("0.0.0.0", container["ports"][0]["containerPort"])
    assert found["Service"]["spec"]["selector"].items() <= pod["metadata"]["labels"].items()
    pause = float(container["lifecycle"]["preStop"]["exec"]["command"][1])
    assert pod["spec"]["terminationGracePeriodSeconds"] > pause + settings.shutdown_timeout
    probed = {value["httpGet"]["path"] for key, value in container.items() if "Probe" in key}
    assert probed <= {route[1] for route in ROUTES}
    if settings.ray_address:
        (group,) = found["RayCluster"]["spec"]["workerGroupSpecs"]
        assert settings.device == "cuda"  # however late the GPUs join
        available = group["replicas"] * gpus(group["template"])
        assert settings.ray_address == found["RayCluster"]["metadata"]["name"] + "-head-svc:6379"
    else:
        available = gpus(pod)
    assert available == settings.tensor_parallel_size * settings.data_parallel_size


def test_compose_connects_the_server_prometheus_and_grafana():
    services = yaml.safe_load((FOLDER / "compose.yaml").read_text())["services"]
    program, *words = json.loads(re.search(r"^ENTRYPOINT (.*)", DOCKERFILE, re.MULTILINE)[1])
    settings = settings_of(*words, *services[program]["command"])
    assert int(services[program]["stop_grace_period"][:-1]) > settings.shutdown_timeout
    mounted = {}
    for service in services.values():
        for source, target, *_ in (volume.split(":") for volume in service["volumes"]):
            if source.startswith("."):
                assert (FOLDER / source).exists()
                mounted[target] = FOLDER / source
    scrape = yaml.safe_load(mounted["/etc/prometheus/prometheus.yml"].read_text())
    assert scrape["scrape_configs"][0]["static_configs"] == [
        {"targets": [f"{program}:{settings.port}"]}
    ]
    assert {f"/etc/prometheus/{name}" for name in scrape["rule_files"]} <= mounted.keys()
    provider = mounted["/etc/grafana/provisioning/dashboards"] / "provider.yml"
    boards = yaml.safe_load(provider.read_text())["providers"][0]["options"]["path"]
    assert list(mounted[boards].glob("*.json"))


def test_the_build_context_holds_every_package():
    packages = tomllib.loads((ROOT / "pyproject.toml").read_text())["tool"]["setuptools"][
        "packages"
    ]
    kept = set(re.findall(r"^!(.*)", (ROOT / ".dockerignore").read_text(), re.MULTILINE))
    assert {package.split(".")[1] for package in packages} <= kept
    for source in re.findall(r"^COPY (\S+)", DOCKERFILE, re.MULTILINE):
        assert (ROOT / source).is_file()
