"""Replicas on a real Ray cluster of two nodes, with one CPU each to begin with."""

import shutil
import subprocess

import pytest
from http_calls import wait_until
from ray_cluster import ADDRESS, HEAD, OTHER, two_hosts
from reference import greedy, load_reference
from servers import (
    Server,
    all_gone,
    assert_same_reply,
    await_replacement,
    listening_hosts,
    serve_command,
    serving,
)
from tiny_models import write_with_tokenizer

BODY = {"prompt": "Once", "seed": 3, "max_tokens": 150, "ignore_eos": True, "logprobs": 0}
FLAGS = [f"--ray-address={ADDRESS}", "--api-server-count=1", "--grammar-compilers=1"]


@pytest.fixture(scope="module")
def cluster():
    with two_hosts() as cluster:
        for host in (HEAD, OTHER):
            cluster.start_node(host, cpus=1)
        yield cluster


def serving_on(cluster, model, *flags, **options):
    return serving(model, *FLAGS, *flags, prefix=cluster.on(HEAD), env=cluster.env, **options)


def refusal(cluster, model, *flags, **env):
    command = [*cluster.on(HEAD), *serve_command(model, *FLAGS, "--grammar-backend=none", *flags)]
    ended = subprocess.run(
        command, env=cluster.env | env, capture_output=True, text=True, timeout=120
    )
    assert ended.returncode == 1
    return ended.stderr


def hosts(server, role):
    return [each["host"] for each in server.info()["processes"] if each["role"] == role]


def test_a_wrong_token_and_a_folder_that_a_node_lacks_are_refused(cluster, tiny_model):
    reason = refusal(cluster, tiny_model, RAY_AUTH_TOKEN="wrong")
    assert "token" in reason.partition(f"can't join the Ray cluster at {ADDRESS}")[2]
    private = shutil.copytree(tiny_model, cluster.disks[HEAD] / "model")
    reason = refusal(cluster, private, "-tp", "2", "--device=cpu")
    assert f"can't start on {OTHER}: it has no {private}" in reason


def test_a_group_spans_the_nodes_and_dies_with_its_launcher(cluster, tiny_model, tiny_url):
    """Each node has the hub model in its own cache, and the second can't see the launcher's."""
    for disk in cluster.disks.values():
        shutil.copytree(tiny_model, disk / "models--test--tiny/snapshots" / ("a" * 40))
    body = BODY | {"max_tokens": 20, "regex": "[a-z ]{200}", "observers": ["entropy"]}
    expected = Server(None, tiny_url).stream(**body)
    flags = ["-tp", "2", "--revision", "a" * 40]
    with cluster.entered(), serving_on(cluster, "test/tiny", *flags) as server:
        assert_same_reply(server.stream(**body), expected)
        assert sorted(hosts(server, "worker")) == [HEAD, OTHER]
        assert server.info()["settings"]["device"] == "cpu"
        assert hosts(server, "front") == [HEAD]  # so fronts can share one file of responses
        everyone = server.processes()
        for process, listed in zip(everyone, server.info()["processes"], strict=True):
            http_host = {"127.0.0.1"} if listed["role"] == "front" else set()
            assert listening_hosts([process]) == {listed["host"], *http_host}
            assert "RAY_AUTH_TOKEN" not in process.environ()
        server.popen.kill()
        wait_until(lambda: all_gone(everyone))


def test_a_lost_node_costs_no_request_and_its_replica_waits_for_room(cluster, tiny_model, tmp_path):
    flags = ["-dp", "2", "--grammar-backend=none", "--watchdog-timeout=6", "--device=cpu"]
    with (
        open(tmp_path / "log", "w") as log,
        cluster.entered(),
        serving_on(cluster, tiny_model, *flags, stderr=log) as server,
    ):
        everyone, doomed = server.processes(), hosts(server, "scheduler").index(OTHER)
        scheduler, calm = server.processes("scheduler")[doomed], server.stream(**BODY)

        def lose_node():
            if server.metric("requests_running")[doomed]:
                cluster.set_link("down")  # so that nothing says goodbye
                cluster.kill_node(OTHER)

        for _ in range(20):  # until one runs there
            assert_same_reply(server.stream(lose_node, **BODY), calm)
            if all_gone([scheduler]):
                break
        assert sum(server.metric("resumed_requests_total")) == 1
        wait_until(lambda: f"room: replica {doomed} needs 1 CPUs" in (tmp_path / "log").read_text())
        assert (server.status("/health"), hosts(server, "worker")) == (200, [HEAD])

        cluster.set_link("up")
        cluster.start_node(OTHER, cpus=2, gpus=1)  # only in Ray's books
        await_replacement(server, scheduler, len(everyone))
        assert sorted(hosts(server, "worker")) == [HEAD, OTHER]
        everyone = server.processes()
        server.popen.terminate()
        assert server.popen.wait() == 0
        wait_until(lambda: all_gone(everyone))

    shortage = refusal(cluster, tiny_model, "-tp", "2")
    assert "needs 2 GPUs and 2 CPUs" in shortage
    assert f"free: 0 GPUs and 1 CPUs on {HEAD}; 1 GPUs and 2 CPUs on {OTHER}" in shortage
    flags = ["-tp", "2", "--grammar-backend=none", "--device=cpu"]
    experts, prompt = write_with_tokenizer(tmp_path / "experts", "GptOssForCausalLM"), [*range(90)]
    with cluster.entered(), serving_on(cluster, experts, *flags) as server:
        assert hosts(server, "worker") == [OTHER, OTHER]  # where it now fits
        reply = server.stream(prompt=prompt, max_tokens=20, temperature=0, ignore_eos=True)
    assert reply["token_ids"] == greedy(load_reference(experts), prompt, 20)
