"""A resident teacher under Slurm, and slurm/on-policy.sbatch."""

import json
import sys
from pathlib import Path

import numpy as np
import pytest

from support.harness import ROOT, TEACHER, run
from support.servers import skip_unless_built
from support.small_jobs import wait_until

SERVE = ["--model", TEACHER, "--device=cpu", "--threads=1"]


@pytest.fixture(autouse=True)
def _need_the_server():
    skip_unless_built()


def run_beside_teacher(cluster, options, trainer, **checks):
    """Returns the job's log."""
    script = [ROOT / "slurm/on-policy.sbatch", *options, "--", *trainer]
    try:
        cluster.run("sbatch", "--wait", "--output=log", *script, **checks)
    finally:
        print(Path("log").read_text())
    return Path("log").read_text()


def test_trls_server_trainer_has_the_losses_of_a_transformers_teacher(cluster):
    trainer = [sys.executable, Path(__file__).with_name("trl_student.py"), TEACHER]
    env = {"LLMBATCH_API_KEY": "sesame-0pen", "OMP_NUM_THREADS": 1, "HF_HUB_OFFLINE": 1}
    log = run_beside_teacher(cluster, SERVE, trainer, env=env, timeout=600)
    result = json.loads(Path("losses.json").read_text())
    assert result["host"] == "n2"
    assert "at http://n1:" in log
    assert "for 9 requests" in log
    assert "sesame" not in log
    for name, losses in result["losses"].items():
        print(name, losses)
        assert len(set(losses["served"])) == 3
        np.testing.assert_allclose(losses["served"], losses["transformers"], 1e-4, err_msg=name)


def test_the_job_has_the_exit_code_of_whichever_fails(cluster):
    assert "for 0 requests" in run_beside_teacher(cluster, SERVE, ["sh", "-c", "exit 7"], status=7)
    run_beside_teacher(cluster, ["--model=absent"], ["touch", "trained"], status=2)
    assert not Path("trained").exists()


def test_a_key_that_the_trainer_would_not_get_is_refused():
    script = ["bash", ROOT / "slurm/on-policy.sbatch", *SERVE, "--api-key=sesame", "--", "true"]
    assert "LLMBATCH_API_KEY" in run(script, status=2).stderr


def test_replicas_on_both_nodes_serve_until_term(cluster):
    address = Path("address")
    launch = ["srun", "-N2", "--job-name=teacher", "llmbatch", "serve", *SERVE, "--port=0"]
    client = (
        "import json, sys, urllib.request as u; "
        "asked = json.dumps({'prompt': [list(range(5, 105))] * 4, 'prompt_logprobs': 3}).encode(); "
        "print(u.urlopen(sys.argv[1], asked).read().decode())"
    )
    with cluster.started(*launch, "--address-file", address) as server:
        wait_until(address.exists, "the server")
        url = f"{address.read_text().strip()}/v1/completions"
        reply = cluster.run(sys.executable, "-c", client, url, env={"no_proxy": "*"}).stdout
        first, *others = (choice["prompt_logprobs"] for choice in json.loads(reply)["choices"])
        assert len(first) == 100
        assert others == [first] * 3
        cluster.run("scancel", "--signal=TERM", "--name=teacher")
        stderr = server.communicate(timeout=60)[1]
    assert server.returncode == 0, stderr
    assert "2 nodes: 2 replicas" in stderr
