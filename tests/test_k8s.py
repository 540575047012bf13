"""Manifests, diagnoses and the controller's API, with no cluster."""

import os
import threading
from http.client import HTTPConnection

import pytest
from hypothesis import given
from hypothesis import strategies as st
from ruamel.yaml import YAML

from mbt_k8s.render import JobRequest, render_job
from mbt_k8s.site import Site
from mbt_runner.api import _version, make_server, remote_lab
from mbt_stages.errors import UserError
from support import ROOT, SPECS, Bench, mbt_run

yaml = YAML(typ="safe", pure=True)


def test_render_works_offline_and_follows_the_site(tmp_path):
    (tmp_path / "site.yaml").write_text(
        "site: {image: lab/gpu:1, pools: [{resource: amd.com/gpu, memoryGib: 48, perNode: 2}]}"
    )
    env = {**os.environ, "HF_HUB_OFFLINE": "1"}
    result = mbt_run("render", SPECS / "table1.yaml", "--site", tmp_path / "site.yaml", env=env)
    jobs = list(yaml.load_all(result.stdout))
    assert len({job["metadata"]["name"] for job in jobs}) == len(jobs) > 30
    limits = {}
    for job in jobs:
        annotations, [container] = job["metadata"]["annotations"], job["spec"]["template"]["spec"]["containers"]
        assert "mbt-runner/placeholder" in annotations
        assert container["image"] == "lab/gpu:1"
        limits[annotations["mbt-runner/steps"].split(",")[0]] = (
            job["spec"]["completions"],
            container["resources"]["limits"].get("amd.com/gpu"),
        )
    assert (limits["4b/draft"], limits["4b/mbt-s/sft"]) == ((8, "1"), (2, "2"))
    assert limits["data/hotpotqa-train"] == (1, None)


def test_renders_defaults_are_the_charts():
    text = (ROOT / "charts/mbt/values.yaml").read_text()
    derived = {"release", "claim", "store_path", "cache_path", "external_mlflow", "postgres_secret"}
    assert yaml.load(text)["site"] == Site().model_dump(by_alias=True, exclude=derived)
    assert Site.from_values(text, "values.yaml") == Site()


@given(st.text() | st.sampled_from(['"\n  hostNetwork: true', "{{ job }}", "a\u2028b", "\x85", "\U0001f600"]))
def test_any_text_stays_text_in_a_manifest(text):
    request = JobRequest("job", ["run"], 1, 1, 1, 1, annotations={"note": text})
    assert yaml.load(render_job(request, Site()))["metadata"]["annotations"] == {"note": text}


def test_the_api_gives_what_the_lab_gives(toy_spec, tmp_path):
    bench = Bench(tmp_path / "store", toy_spec, "methods=[base]").run()
    with make_server(bench.lab, port=0) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        remote = remote_lab(lambda: HTTPConnection(*server.server_address))
        assert remote.experiment("toy") == bench.experiment
        assert remote.finished([*bench.experiment.steps, "other"]) == sorted(bench.experiment.steps)
        assert remote.report(experiment=bench.experiment) == bench.report()
        with pytest.raises(UserError, match="Did you mean 'toy'"):
            remote.status("toys")
        for version, body, message in [
            ("0.0", "{}", b"This command is version 0.0, and the controller 0.1.0+"),
            (None, '{"name": "../x"}', b"pattern"),
        ]:
            connection = HTTPConnection(*server.server_address)
            connection.request("POST", "/cancel", body, {"Mbt-Version": version or _version()})
            assert message in connection.getresponse().read()
        server.shutdown()
