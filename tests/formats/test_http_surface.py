"""A running controller still serves the routes, schemas and metrics that were released."""

import json

import httpx
import pytest
from formats.released import HERE, losses
from prometheus_client.parser import text_string_to_metric_families
from support.cli import TIMEOUT
from support.cluster import cluster_up

from shoal.resources import Resources

PROSE = ("description", "summary", "title")
RESOURCES_AS_LIST = {"$ref": "#/components/schemas/Resources"}


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    config = (HERE / "config-1.toml").read_text()
    with cluster_up(tmp_path_factory.mktemp("cluster"), config) as cluster:
        yield cluster


def get(cluster, path):
    headers = {"Authorization": f"Bearer {cluster.token}"}
    response = httpx.get(cluster.address + path, headers=headers, timeout=TIMEOUT, trust_env=False)
    return response.raise_for_status()


def outline(part):
    """An OpenAPI document without its prose, and with lists that may grow keyed by name."""
    if isinstance(part, list):
        return [outline(item) for item in part]
    if not isinstance(part, dict):
        return part
    # A field that is named "title" has a schema as its value, not text.
    kept = {k: outline(v) for k, v in part.items() if not (k in PROSE and isinstance(v, str))}
    if isinstance(kept.get("parameters"), list):
        kept["parameters"] = {f"{p.pop('in')} {p.pop('name')}": p for p in kept["parameters"]}
    if isinstance(kept.get("enum"), list):
        kept["enum"] = dict.fromkeys(kept["enum"], True)
    if kept.get("type") == "object" and "properties" in kept:
        required = kept.pop("required", [])
        for name, field in kept["properties"].items():
            field["required"] = name in required
    return kept


def api(cluster):
    document = get(cluster, "/openapi.json").json()
    # A job's resources may also be named. The released form must remain one of the choices.
    resources = document["components"]["schemas"]["JobSpec"]["properties"]["resources"]
    resources |= next(each for each in resources.pop("anyOf") if each == RESOURCES_AS_LIST)
    resources["default"] = list(Resources.of(**resources["default"]))
    return outline({key: document[key] for key in ("paths", "components")})


def pinned(path):
    """A pinned outline, without the keyword that only newer releases of msgspec write."""

    def trim(part):
        return {key: value for key, value in part.items() if key != "propertyNames"}

    return json.loads(path.read_text(), object_hook=trim)


def series(cluster):
    """The type of each series, and the names of its labels."""
    return {
        sample.name: {"type": family.type, "labels": dict.fromkeys(sample.labels, True)}
        for family in text_string_to_metric_families(get(cluster, "/metrics").text)
        for sample in family.samples
    }


@pytest.mark.parametrize("path", sorted(HERE.glob("openapi-*.json")), ids=lambda path: path.stem)
def test_the_routes_and_schemas_of_the_api(cluster, path):
    assert losses(pinned(path), api(cluster)) == []


def test_the_metrics(cluster):
    assert losses(json.loads((HERE / "metrics-1.json").read_text()), series(cluster)) == []
