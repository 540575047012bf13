"""What the chart renders, with no cluster."""

import json
import shutil
import subprocess

import pytest
from ruamel.yaml import YAML

from mbt_k8s.render import labels
from mbt_k8s.site import Site
from mbt_runner.manifests import manifest, site_environment
from mbt_runner.mlflow_server import database_uri
from mbt_runner.schedule import simulate
from support import ROOT, SPECS, compiled, lacking

yaml = YAML(typ="safe", pure=True)
EVERYTHING = {
    "site": {
        "imagePullSecrets": ["pull"],
        "pools": [
            {"name": "h100", "runtimeClass": "nvidia", "nodeSelector": {"gpu": "h100"}, "tolerations": [{"key": "lab"}]}
        ],
        "cpu": {"nodeSelector": {"gpu": "none"}},
        "priorityClass": "low",
        "queue": "lab",
        "hub": {"tokenSecret": "hub", "endpoint": "https://mirror.example", "cacheClaim": "cache", "offline": True},
    },
    "users": [{"kind": "Group", "name": "researchers"}],
    "store": {"existingClaim": "ours"},
    "mlflow": {"external": {"url": "https://mlflow.example", "credentialsSecret": "login"}},
}


def rendered(values):
    if not shutil.which("helm"):
        lacking("cluster", "needs helm")
    command = ["helm", "template", "mbt", ROOT / "charts/mbt", "-f", "-"]
    run = subprocess.run(command, input=json.dumps(values), capture_output=True, text=True)
    if run.returncode:
        raise ValueError(run.stderr)
    return {(found["kind"], found["metadata"]["name"]): found for found in yaml.load_all(run.stdout) if found}


def test_the_defaults_stay_in_the_namespace_and_keep_the_volumes():
    objects = rendered({})
    kinds = "ConfigMap Deployment NetworkPolicy PersistentVolumeClaim Pod Role RoleBinding Service ServiceAccount"
    assert {kind for kind, _ in objects} == set(kinds.split())
    claims = [found for (kind, _), found in objects.items() if kind == "PersistentVolumeClaim"]
    assert [claim["metadata"]["annotations"] for claim in claims] == [{"helm.sh/resource-policy": "keep"}] * 2
    for name in ("mbt-controller", "mbt-mlflow"):
        [container] = objects["Deployment", name]["spec"]["template"]["spec"]["containers"]
        assert {"startupProbe", "livenessProbe"} <= container.keys()
        assert {"name": "MLFLOW_DISABLE_TELEMETRY", "value": "true"} in container["env"]


def test_the_network_policies_admit_only_the_releases_own_pods():
    def callers(component):
        policy = objects["NetworkPolicy", f"mbt-{component}"]["spec"]
        assert (policy["podSelector"]["matchLabels"], policy["policyTypes"]) == (labels(component, "mbt"), ["Ingress"])
        return [source for rule in policy.get("ingress", []) for source in rule["from"]]

    objects = rendered({})
    for component, allowed in {"controller": [], "job": ["job"], "mlflow": ["controller", "job", "test"]}.items():
        assert callers(component) == [{"podSelector": {"matchLabels": labels(name, "mbt")}} for name in allowed]
    assert "NetworkPolicy" not in {kind for kind, _ in rendered({"networkPolicy": False})}


@pytest.mark.parametrize("values", [{}, EVERYTHING, {"mlflow": {"postgresSecret": "database"}}])
def test_render_reads_values_as_the_controller_gets_them(values):
    given = rendered(values)["ConfigMap", "mbt-site"]["data"]["site.json"]
    assert Site.model_validate_json(given) == Site.from_values(json.dumps(values), "values.yaml")


def test_every_site_setting_reaches_the_jobs_that_it_is_for():
    assert not {"PersistentVolumeClaim"} & {kind for kind, _ in rendered(EVERYTHING)}
    site = Site.from_values(json.dumps(EVERYTHING), "values.yaml")
    jobs = simulate([compiled(SPECS / "table1.yaml", "methods=[base]").wanted_steps()], set(), "mbt", site.pools)
    loading, answering = (yaml.load(manifest(job, site))["spec"]["template"]["spec"] for job in jobs[:2])
    assert (loading["nodeSelector"], answering["nodeSelector"]) == ({"gpu": "none"}, {"gpu": "h100"})
    assert [toleration["key"] for toleration in answering["tolerations"]] == ["nvidia.com/gpu", "lab"]
    assert (answering["runtimeClassName"], "void" in str(loading), "void" in str(answering)) == ("nvidia", True, False)
    assert ("HF_TOKEN" in str(loading), "HF_TOKEN" in str(answering)) == (True, False)
    for pod in (loading, answering):
        assert (pod["priorityClassName"], pod["imagePullSecrets"]) == ("low", [{"name": "pull"}])
        assert pod["automountServiceAccountToken"] is False
        assert pod["volumes"][0]["persistentVolumeClaim"] == {"claimName": "ours"}
        assert pod["containers"][0]["envFrom"] == [{"secretRef": {"name": "login"}}]
    assert site_environment(site).items() >= {"HF_HUB_OFFLINE": "1", "MBT_MLFLOW_ARTIFACTS": "path"}.items()


@pytest.mark.parametrize(
    ("values", "message"),
    [
        ({"site": {"pools": [{"memoryGiB": 80}]}}, "memoryGiB"),
        ({"controller": {"resources": {"limit": {}}}}, "limit"),
        ({"site": {"pools": [{}, {"budget": 2}]}}, "a name of its own"),
        ({"site": {"env": {"HTTPS_PROXY": "http://me:password@proxy"}}}, "HTTPS_PROXY"),
        ({"site": {"env": {"HF_TOKEN": "x"}}}, "HF_TOKEN"),
        ({"mlflow": {"external": {"url": "https://me:password@mlflow.example"}}}, "external/url"),
        ({"site": {"hub": {"cacheClaim": "cache"}}}, "site.hub.offline"),
        ({"mlflow": {"external": {"credentialsSecret": "login"}}}, "needs a url"),
    ],
)
def test_mistaken_values_are_refused(values, message):
    with pytest.raises(ValueError, match=message):
        rendered(values)


def test_a_database_uri_is_read_as_people_save_it_or_refused_without_its_password():
    for given in ("postgres://me:p%40ss@db:5432/mlflow\n", "postgresql+psycopg2://me:p%40ss@db:5432/mlflow"):
        assert database_uri(given) == "postgresql+psycopg://me:p%40ss@db:5432/mlflow"
    for given in ("postgresql://me:p@sesame@db/mlflow", "postgresql://me:a/sesame@db/mlflow", "jdbc:x://me:sesame@db"):
        with pytest.raises(SystemExit) as refusal:
            database_uri(given)
        assert "sesame" not in str(refusal.value)
