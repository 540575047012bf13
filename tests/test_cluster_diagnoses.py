"""What cannot work is named, with its cure, within 30 s. Once it is mended, the work goes on by itself."""

import pytest

from cluster import DIAGNOSIS_SECONDS, NO_MLFLOW, merged, restricted_namespace
from faults import Faults, job_of
from support import SPECS, eventually, mbt_run, trivial_experiment

ON_CLUSTER = ["--runtime", "kubernetes", "--detach"]


@pytest.fixture(scope="module")
def installed():
    with restricted_namespace() as space:
        space.values = merged(space.values, NO_MLFLOW | {"site": {"pools": [{"perNode": 16, "budget": 16}]}})
        space.values["store"] = {"accessMode": "ReadWriteOnce"}
        space.install()
        yield space


@pytest.fixture
def site(installed):
    yield installed
    installed.clear()


def start(site, name):
    site.api.apply(trivial_experiment(name, 1), "tester", False)


def test_the_api_server_accepts_every_job_of_table1_under_restricted(empty, tmp_path):
    (tmp_path / "site.yaml").write_text("site: {queue: lab, pools: [{perNode: 2}], hub: {tokenSecret: token}}")
    manifests = mbt_run("render", SPECS / "table1.yaml", "--site", tmp_path / "site.yaml").stdout
    create = ["kubectl", "create", "--dry-run=server", "--validate=strict", "--warnings-as-errors", "-f", "-"]
    assert empty.call(*create, input=manifests).stdout.count("created") == manifests.count("kind: Job") > 30
    with pytest.raises(AssertionError, match="would violate PodSecurity"):
        empty.call(*create, input=manifests.replace("runAsNonRoot: true", "runAsNonRoot: false"))


def test_no_chart_no_access_and_a_store_that_is_not_bound(empty):
    result = empty.mbt_run("apply", SPECS / "table1.yaml", user=None)
    assert (result.returncode, len(result.stderr.splitlines())) == (1, 1)
    assert f"not installed in namespace '{empty.name}'. Run `helm install" in result.stderr
    empty.install({**NO_MLFLOW, "store": {"storageClass": "absent"}}, wait=False)
    assert "Ask the cluster's admin for access" in empty.mbt_run("status", user="stranger").stderr
    eventually(lambda: "offers ReadWriteMany" in empty.mbt_run("status").stderr, DIAGNOSIS_SECONDS)


def test_a_store_that_cannot_be_written_to(site, toy_spec):
    site.store.root.chmod(0o755)
    try:
        assert "cannot be written to by user 10001" in site.mbt_run("apply", toy_spec, *ON_CLUSTER).stderr
    finally:
        site.store.root.chmod(0o777)


def test_a_bad_image_then_a_queue(site):
    site.install({"site": {"image": "localhost/absent:1"}})
    start(site, "image")
    site.says("image", "image cannot be pulled", "site.image")
    site.install({"site": {"queue": "lab"}})
    site.says("image", "waits for Kueue", "'lab'")
    [job] = [job["metadata"] for job in site.jobs() if job["spec"]["suspend"]]
    assert job["labels"]["kueue.x-k8s.io/queue-name"] == "lab"
    Faults(site).suspend(job["name"], False)
    site.finish("image")
    assert not site.store.failures()


def test_out_of_memory_is_tried_again_with_twice_as_much(site):
    site.install({"site": {"memoryScale": 0.002}})
    start(site, "memory")
    site.says("memory", "ran out of memory at 18Mi", "memoryScale")
    site.finish("memory")


def test_a_stalled_step_is_restarted_and_a_deleted_job_costs_no_attempt(site):
    faults = Faults(site)
    site.install({"site": {"stallMinutes": 0.1}})
    faults.close("start")
    start(site, "stall")
    faults.held()
    site.says("stall", "Attempt 2 of 3", "no progress for 0.1 minutes")
    [pod] = faults.held()
    site.call("kubectl", "delete", "job", job_of(pod))
    faults.reset()
    [step] = site.finish("stall").steps
    assert len(site.store.failures()[step.key]) == 1


def test_a_missing_secret_and_a_quota(site):
    site.call("kubectl", "create", "secret", "generic", "login", "--from-literal=MLFLOW_TRACKING_TOKEN=x")
    site.install({"mlflow": {"external": {"credentialsSecret": "login"}}})
    site.call("kubectl", "delete", "secret", "login")
    site.call("kubectl", "create", "quota", "few", "--hard=pods=1")
    eventually(lambda: site.get("quota", "few")["status"].get("used"), pause=0.5)
    start(site, "secret")
    site.says("secret", "exceeded quota: few", "or is raised")
    site.call("kubectl", "delete", "quota", "few")
    site.says("secret", 'secret "login" not found', "Create that")
    site.call("kubectl", "create", "secret", "generic", "login", "--from-literal=MLFLOW_TRACKING_TOKEN=x")
    site.finish("secret")


def test_a_job_that_no_node_can_hold_is_told_from_one_that_was_preempted_and_whose_gpus_are_busy(site, toy_spec):
    wide = ["--set", "methods=[base]", "--set", "students.toy.gpus=16", *ON_CLUSTER]
    refused = site.mbt_run("apply", toy_spec, *wide, user=None)
    assert "needs 16 nvidia.com/gpu in one pod, and the nearest node has 8" in refused.stderr
    site.call("kubectl", "create", "quota", "gpus", "--hard=requests.nvidia.com/gpu=12")
    assert "the quota 'gpus' allows 12" in site.mbt_run("apply", toy_spec, *wide).stderr
    site.call("kubectl", "delete", "quota", "gpus")
    assert (site.api.names(), site.jobs()) == ([], [])

    site.submit(toy_spec, "methods=[base]", "students.toy.gpus=16")  # as for a user who may not see nodes
    site.says("toy", "No node is large enough", "lower the spec's `gpus`")
    [pod] = [pod for pod in site.pods() if pod["status"]["phase"] == "Pending"]
    container = {"name": "sleep", "image": pod["spec"]["containers"][0]["image"], "command": ["sleep", "600"]}
    container |= {"resources": {"limits": {"nvidia.com/gpu": 8}}}
    container |= {"securityContext": pod["spec"]["containers"][0]["securityContext"]}
    other = {"containers": [container], "securityContext": pod["spec"]["securityContext"]}
    other |= {"terminationGracePeriodSeconds": 0}
    site.call("kubectl", "create", "priorityclass", site.name, "--value=1000")
    faults = Faults(site)
    faults.close("start")
    site.submit(toy_spec, "methods=[base]", "students.toy.gpus=1")
    faults.held()
    other["priorityClassName"] = site.name
    site.create({"apiVersion": "v1", "kind": "Pod", "metadata": {"name": "other"}, "spec": other})
    site.says("toy", "The nodes are busy", "Insufficient nvidia.com/gpu")
    site.call("kubectl", "delete", "pod/other", f"priorityclass/{site.name}")
    faults.held()
    faults.reset()
    assert not site.store.failures().keys() & site.api.experiment("toy").steps.keys()


def test_uninstalling_stops_the_jobs_and_keeps_the_store(site):
    faults = Faults(site)
    faults.close("start")
    start(site, "kept")
    faults.held()
    site.call("helm", "uninstall", "mbt", "--wait")
    eventually(lambda: not site.jobs(), pause=0.5)
    faults.reset()
    site.install()
    site.finish("kept")
