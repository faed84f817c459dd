"""One service on several GPUs, and a cache that was filled with none."""

import os
import signal

import numpy as np
import pytest

import hipserve
from hipserve import verify
from hipserve.errors import BufferLost, InvalidRequest
from tests.deploy.support import add_relu, rows, saved
from tests.service.support import Server, eventually

NO_GPU = {"CUDA_VISIBLE_DEVICES": "-1", "HIP_VISIBLE_DEVICES": "-1", "HIP_STUB_DEVICES": "0"}


def plan_ahead_and_serve(graph, device, folder, env):
    """The outputs of a service that found all it needed in a cache that `hipserve plan` filled."""
    with Server(folder, devices=[device], env=env) as server:
        options = f"--target={server.device().target}", f"--cache-dir={server.cache}"
        (ahead,) = rows("plan", saved(graph, folder), *options, env=env | NO_GPU)
        plan = server.client.build(graph)
        outputs = plan.execute(verify.random_inputs(graph))
        assert (ahead["cache"], plan.cache, plan.id) == ("miss", "disk", ahead["id"])
        assert server.metric("hipserve_kernels_compiled_total") == 0
        return outputs


@pytest.mark.gpu
def test_a_cache_filled_with_no_gpu_is_hit_on_a_real_one(gpu_name, tmp_path):
    graph = hipserve.Graph(io_data_type="float16")
    x = graph.tensor("x", (2, 16, 32, 32), (16384, 1, 512, 16))  # channels last, so a request needs a kernel too
    graph.relu(graph.conv_fprop(x, graph.tensor("w", (32, 16, 3, 3)))).set_output()
    graph.matmul(graph.tensor("a", (96, 64)), graph.tensor("b", (64, 80))).set_output()
    graph.sdpa(*(graph.tensor(name, (1, 2, 128, 64)) for name in "qkv"))[0].set_output()
    outputs = plan_ahead_and_serve(graph, gpu_name, tmp_path, {})
    assert not verify.compare(graph, verify.reference(graph, verify.random_inputs(graph)), outputs)


def test_a_cache_filled_with_no_gpu_is_hit_on_the_stub(hip_stub, tmp_path):
    assert plan_ahead_and_serve(add_relu(5, 7), "hip:0", tmp_path, hip_stub)["y"].shape == (5, 7)


def test_two_gpus_share_kernels_and_nothing_else(hip_stub, tmp_path):
    with Server(tmp_path, devices=["auto"], env=hip_stub | {"HIP_STUB_DEVICES": "2"}) as server:
        client, names, x = server.client, ["hip:0", "hip:1"], np.arange(8, dtype=np.float32)
        assert [device.name for device in client.devices()][:2] == names
        plans = [client.build(add_relu(8), device=name) for name in names]
        assert [(plan.device, plan.cache) for plan in plans] == [("hip:0", "miss"), ("hip:1", "disk")]
        assert server.metric("hipserve_kernels_compiled_total") == 1

        first, second = (client.upload(x, device=name) for name in names)
        plans[1].execute({"a": second, "b": x})
        assert [server.metric("hipserve_run_seconds_count", device=name) for name in names] == [0, 1]
        with pytest.raises(InvalidRequest, match="is on hip:1, but the others are on hip:0"):
            plans[0].execute({"a": first, "b": second})

        os.kill(server.device("hip:0").pid, signal.SIGKILL)
        eventually(lambda: server.device("hip:0").restarts)
        assert server.http.get("/v2/health/ready").status_code == 200
        assert second.numpy().tolist() == x.tolist() and server.device("hip:1").restarts == 0
        with pytest.raises(BufferLost):
            first.numpy()
