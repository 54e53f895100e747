"""The examples for Kubernetes and SkyPilot, as far as they can be checked without a cluster."""

import os
import re
import signal
from collections.abc import Callable
from typing import NamedTuple

import kubernetes_validate
import pytest
import yaml
from harness import BIN, ROOT, Job, run

KUBERNETES = yaml.safe_load((ROOT / "recipes/kubernetes-job.yaml").read_text())
SKYPILOT = yaml.safe_load((ROOT / "recipes/skypilot.yaml").read_text())
(CONTAINER,) = KUBERNETES["spec"]["template"]["spec"]["containers"]
DIGITS = "digits --steps 400 --eval-every 20"  # each evaluation prints a line, which shows that training is under way


def kubernetes_verdict(code):
    for rule in KUBERNETES["spec"]["podFailurePolicy"]["rules"]:
        if (codes := rule.get("onExitCodes")) and (code in codes["values"]) == (codes["operator"] == "In"):
            return {"Ignore": "resume", "FailJob": "give up"}[rule["action"]]
    return "retry"


def skypilot_verdict(code):
    recovery = SKYPILOT["resources"]["job_recovery"]
    if code in recovery["recover_on_exit_codes"]:
        return "resume"
    return "retry" if recovery["max_restarts_on_errors"] else "give up"


class Cluster(NamedTuple):
    command: list[str]
    env: dict[str, str]
    send: Callable[[int, int], None]
    on_failure: Callable[[int], str]

    def verdict(self, job):
        """What the cluster does once the job has exited."""
        code = job.wait().code
        return self.on_failure(code) if code else "complete"


CLUSTERS = {
    "kubernetes": Cluster(
        CONTAINER["command"] + CONTAINER["args"],
        {item["name"]: item["value"] for item in CONTAINER["env"]} | {"PROCESSES": "1"},
        os.kill,  # only the container's first process
        kubernetes_verdict,
    ),
    "skypilot": Cluster(
        ["bash", "-c", SKYPILOT["run"]],
        SKYPILOT["envs"] | {"SKYPILOT_NUM_GPUS_PER_NODE": "0"},
        os.killpg,
        skypilot_verdict,
    ),
}


@pytest.fixture(params=CLUSTERS)
def cluster(request):
    return CLUSTERS[request.param]


@pytest.fixture
def run_url(store):
    return store.url


@pytest.fixture
def new_machine(cluster, run_url, tmp_path_factory):
    """Starts the example's command, each time on an empty disk."""

    def start():
        disk = tmp_path_factory.mktemp("disk")
        env = {"RUN": run_url, "RECIPE": DIGITS, "HOME": str(disk), "XDG_CACHE_HOME": str(disk)}
        return Job(*cluster.command, env=cluster.env | env, cwd=disk)

    return start


def evaluated_steps(job):
    """Those after some training. Step 0 is evaluated too."""
    return [int(step) for step in re.findall(r"step ([1-9]\d*) +eval/", job.output)]


def status(run_url):
    return dict(re.findall(r"^(\w+) +(.*)", run(BIN / "acctrain", "status", run_url).stdout, re.MULTILINE))


@pytest.mark.parametrize("version", ["1.31", kubernetes_validate.latest_version()])
def test_the_job_fits_the_schema_of_kubernetes(version):
    kubernetes_validate.validate(KUBERNETES, version, strict=True)


def test_kubernetes_leaves_the_script_as_it_is():
    """It replaces $$ and $(NAME) before the shell sees them."""
    assert not re.search(r"\$\$|\$\(\w+\)", *CONTAINER["args"])


def test_a_terminated_job_is_resumed_to_the_end(cluster, new_machine, run_url):
    with new_machine() as first:
        first.until(lambda: evaluated_steps(first))
        cluster.send(first.process.pid, signal.SIGTERM)
        assert cluster.verdict(first) == "resume", first.output
        assert not first.survivors(0)  # they would end with the container
    paused = status(run_url)
    assert paused["status"] == "paused (signal)"

    with new_machine() as second:
        assert cluster.verdict(second) == "complete", second.output
        assert evaluated_steps(second)[0] >= int(paused["step"].split()[0]) >= 20
        assert evaluated_steps(second)[-1] == 400
    assert status(run_url)["status"] == "finished (completed)"


@pytest.mark.parametrize(
    ("code", "state", "verdicts"),
    [
        (0, "paused (time_limit)", {"resume"}),
        (0, "paused (signal)", {"resume"}),
        (0, "paused (stop_file)", {"give up"}),
        (0, "paused (requested)", {"give up"}),
        (0, "", {"retry", "resume"}),  # the store cannot be reached
        (1, "failed (error)", {"retry", "give up"}),
        (2, "finished (completed)", {"give up"}),  # a bad command, on the URL of an earlier run
    ],
)
def test_only_a_finished_run_completes_the_job(cluster, tmp_path, code, state, verdicts):
    """The script alone, around a stand-in for acctrain, since each real start takes seconds."""
    (program := tmp_path / "acctrain").write_text(
        f'#!/bin/sh\n[ "$1" = train ] && exit {code}\n[ -n "{state}" ] || exit 1\n'
        f'echo "status      {state}"\necho "message     not finished"\n'
    )
    program.chmod(0o755)
    env = {"RUN": "run", "HOME": str(tmp_path), "PATH": f"{tmp_path}{os.pathsep}{os.defpath}"}
    with Job(*cluster.command, env=cluster.env | env, cwd=tmp_path) as job:
        assert cluster.verdict(job) in verdicts, job.output
