"""`LLM` on Ray: each way that a start fails, and what is left afterwards."""

import json
import shutil
import textwrap

import pytest

from tests.support.checkpoints import DATA
from tests.support.cluster import ray_cluster, two_hosts
from tests.support.server import eventually
from tests.support.standin.settings import SITE

pytestmark = pytest.mark.heavy

MODEL = DATA / "tiny-qwen3-moe-w8a8"
CASE = json.loads((MODEL / "expected.jsonl").read_text().splitlines()[0])
PRELUDE = f"""
import json, os, signal, sys, time
import jumar, ray

def start(model={str(MODEL)!r}, **options):
    return jumar.LLM(model, distributed_executor_backend="ray", **options)

def answer(llm):
    params = jumar.SamplingParams(temperature=0, max_tokens=40)
    return llm.chat([{{"role": "user", "content": {CASE["user"]!r}}}], params, use_tqdm=False)[0].outputs[0].text

def wait_until_all_is_free():
    while any(group["state"] != "REMOVED" for group in ray.util.placement_group_table().values()):
        time.sleep(0.05)

def refusal(*args, **options):
    try:
        start(*args, **options)
    except jumar.JumarError as error:
        if ray.is_initialized():
            wait_until_all_is_free()
        return f"{{type(error).__name__}}: {{error}}"

def tell(*values):
    print(json.dumps(values))
"""
IMPATIENT = {"JUMAR_CLUSTER_TIMEOUT_SECONDS": "1"}


def run(host, script, *arguments, env=None):
    return host.run(PRELUDE + textwrap.dedent(script), *arguments, env=env)


@pytest.fixture(scope="module")
def private(tmp_path_factory):
    """A folder that only the head has."""
    return tmp_path_factory.mktemp("private")


@pytest.fixture(scope="module")
def cluster(private):
    with ray_cluster("--num-cpus=1", '--resources={"NPU": 2}', hidden=private) as hosts:
        yield hosts


@pytest.fixture
def head(cluster):
    yield cluster[0]
    eventually(lambda: not any(host.workers() or host.actors() for host in cluster))


def test_too_few_resources(head, cluster):
    script = """
        too_many = refusal(tensor_parallel_size=4)
        with start() as llm:
            try:
                start(tensor_parallel_size=2)
            except jumar.ConfigError as error:
                tell(too_many, str(error), answer(llm))
    """
    too_many, taken, text = run(head, script, env=IMPATIENT)
    assert "needs 4 rank(s) with 1 CPU each, but the Ray cluster has 2 CPU, of which 2 free" in too_many
    assert f"of which 1 free ({head.address}: 0 of 1; {cluster[1].address}: 1 of 1)" in taken
    assert text == CASE["text"]


def test_what_another_host_lacks(head, cluster, private):
    shutil.copytree(MODEL, private / "model")
    (private / "house_models.py").write_text(
        "from jumar.models.qwen3_moe import Qwen3MoeForCausalLM\nclass Ours(Qwen3MoeForCausalLM): pass"
    )
    script = """
        os.chdir(sys.argv[1])
        sys.path.append(sys.argv[1])
        folder = refusal("model", tensor_parallel_size=2)
        jumar.ModelRegistry.register_model("Qwen3MoeForCausalLM", "house_models:Ours")
        package = refusal(tensor_parallel_size=2)
        from importlib import metadata
        metadata.version = lambda name, real=metadata.version: "99.0" if name == "jumar" else real(name)
        tell(folder, package, refusal(tensor_parallel_size=2))
    """
    folder, package, version = run(head, script, private)
    assert folder.startswith(f"ModelError: On {cluster[1].address}: There is no folder '{private}/model'")
    assert f"on {cluster[1].address} cannot start: No module named 'house_models'" in package
    assert "and this host has 99.0" in version


def test_a_programs_own_connection_and_model_and_a_step_down(head):
    script = """
        from jumar.layers import SparseMLP
        from jumar.models.qwen3_moe import Qwen3MoeForCausalLM

        class Shy(Qwen3MoeForCausalLM):
            def __init__(self, *args):
                super().__init__(*args)
                assert os.environ["JUMAR_GREETING"] == "hello"
                next(m for m in self.modules() if isinstance(m, SparseMLP)).register_forward_pre_hook(refuse)

        def refuse(*_):
            from jumar.backends.cpu.launcher import current_recording
            if current_recording.get():
                raise RuntimeError("no capture here")

        ray.init(namespace="mine")
        jumar.ModelRegistry.register_model("Qwen3MoeForCausalLM", Shy)
        with start(tensor_parallel_size=2, compilation_config={"cudagraph_mode": "PIECEWISE"}) as llm:
            text, report = answer(llm), llm.graph_report()
        wait_until_all_is_free()
        tell(text, report, ray.get_runtime_context().namespace)
    """
    text, report, namespace = run(head, script, env={"JUMAR_GREETING": "hello"})
    assert (text, report["mode"], namespace) == (CASE["text"], "NONE", "mine")
    assert "no capture here" in json.dumps(report["fallbacks"])


def test_ranks_get_the_devices_that_ray_reserved(head):
    """On the stand-in for torch_npu. The second engine must not be given the first one's device."""
    script = """
        import psutil

        def visible():
            workers = [p for p in psutil.process_iter(["cmdline"]) if "jumar.processes" in str(p.info["cmdline"])]
            ours = [p.environ() for p in workers if p.environ().get("JUMAR_MARK") == str(os.getpid())]
            return sorted(own["ASCEND_RT_VISIBLE_DEVICES"] for own in ours)

        os.environ["JUMAR_MARK"] = str(os.getpid())
        small = dict(max_num_seqs=4, max_num_batched_tokens=64, num_gpu_blocks_override=12, enforce_eager=True)
        graphs = {"enforce_eager": False, "compilation_config": {"cudagraph_capture_sizes": [4, 64]}}
        with start(tensor_parallel_size=2, **small | graphs) as llm:
            together, text, report = visible(), answer(llm), llm.graph_report()

        @ray.remote(num_cpus=0, resources={"NPU": 1})
        class Neighbour:
            def device(self):
                return os.environ["ASCEND_RT_VISIBLE_DEVICES"]

        wait_until_all_is_free()
        neighbours = [Neighbour.remote() for _ in range(3)]
        taken = ray.get([neighbour.device.remote() for neighbour in neighbours])
        with start(**small) as llm:
            tell(together, text, report["verified"], sorted(taken + visible()), answer(llm))
    """
    env = {"PYTHONPATH": f"{SITE}:{DATA.parents[1]}"}
    assert run(head, script, env=env) == [["0,1", "0,1"], CASE["text"], True, [*"0011"], CASE["text"]]


def test_replicas_divide_what_another_job_has_left():
    script = """
        ray.init()
        taken = [{"CPU": 5, f"node:{sys.argv[1]}": 0.1}, {"CPU": 1, f"node:{sys.argv[2]}": 0.1}]
        ray.get(ray.util.placement_group(taken).ready())
        while ray.available_resources()["CPU"] > 4:
            time.sleep(0.05)
        with start(data_parallel_size=2) as llm:
            groups = ray.util.placement_group_table().values()
            tell(sorted(sum(own["CPU"] for own in group["bundles"].values()) for group in groups), answer(llm))
    """
    with ray_cluster("--num-cpus=5") as (head, other):
        assert run(head, script, head.address, other.address) == [[2, 2, 6], CASE["text"]]


def test_a_cluster_that_is_not_there():
    script = """
        def at(address):
            os.environ["RAY_ADDRESS"] = address
            return refusal()

        tell(*map(at, sys.argv[1:]))
    """
    with two_hosts() as (host, other):
        silent, client, nonsense = run(
            host, script, f"{other.address}:6379", "ray://a:1", "head", env=IMPATIENT
        )
    assert f"The Ray cluster at {other.address}:6379 did not answer within 1 s" in silent
    assert "cannot use Ray Client" in client
    assert "RAY_ADDRESS='head' names no cluster" in nonsense


def test_replicas_share_one_local_cluster_that_ends_with_the_program():
    script = """
        signal.signal(signal.SIGTERM, signal.SIG_IGN)
        llm = start(data_parallel_size=2)
        groups = [group["state"] for group in ray.util.placement_group_table().values()]
        tell(answer(llm), groups, signal.getsignal(signal.SIGTERM) is signal.SIG_IGN)
    """
    with two_hosts() as (host, _):
        assert run(host, script) == [CASE["text"], ["CREATED"] * 2, True]
        eventually(lambda: not host.processes())


@pytest.mark.parametrize("lost", ["another host", "the head"])
def test_a_host_is_cut_off_from_a_tensor_group(lost, record_property):
    """The rank that is left waits in Gloo, whose own deadline is minutes away."""
    script = """
        import subprocess

        # These hosts see each other's processes, so Ray must be told which one it is on.
        ray.init(f"{sys.argv[3]}:6379", _node_ip_address=sys.argv[4])
        llm = start(tensor_parallel_size=2)
        before = answer(llm)
        subprocess.run(["ip", "-n", sys.argv[1], "link", "set", "wire", "down"], check=True)
        cut = time.monotonic()
        try:
            answer(llm)
        except jumar.EngineError as error:
            failure, noticed = str(error), time.monotonic() - cut
        llm.close()
        closed, after = time.monotonic() - cut, []
        if sys.argv[2] == "another host":
            os.environ["JUMAR_CLUSTER_TIMEOUT_SECONDS"] = "5"
            try:
                start(tensor_parallel_size=2)
            except jumar.ConfigError as error:
                after = [str(error), answer(start())]
        tell(before, failure, after, [noticed, closed])
    """
    with ray_cluster("--num-cpus=1") as hosts:
        here, there = hosts if lost == "another host" else reversed(hosts)
        before, failure, after, seconds = run(here, script, there.name, lost, hosts[0].address, here.address)
        record_property("seconds until noticed and until closed", seconds)
        assert before == CASE["text"]
        assert f"Worker 1 on {there.address} was cut off" in failure
        if lost == "another host":
            assert "the Ray cluster has 1 CPU, of which 1 free" in after[0] and after[1] == CASE["text"]
        eventually(lambda: not any(host.workers() for host in hosts))
