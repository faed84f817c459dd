"""The disk cache: across restarts, between services, and when the disk lets it down."""

import ctypes
import os
import resource
import shutil
import stat
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import hipserve
from hipserve.compiler.disk_cache import DiskCache
from hipserve.settings import StartError
from tests.service.support import (
    CONVOLVED,
    IMAGE,
    ONES,
    Server,
    as_json,
    assert_error,
    convolution,
    eventually,
    infer,
    random,
    relu,
)

KEY = {"triton": "3.6"}
PR_CAPBSET_DROP, CAP_DAC_OVERRIDE = 24, 1


def files(folder):
    return [path for path in folder.rglob("*") if path.is_file()]


def runs_right(server, size):
    plan = server.client.build(relu(size))
    np.testing.assert_array_equal(plan.execute({"x": random(size)})["y"], np.maximum(random(size), 0))
    return plan.cache


def test_a_restart_compiles_nothing_even_from_a_read_only_folder(tmp_path):
    knobs = {"global.benchmarking": 1}
    with Server(tmp_path) as first:
        plan, buffer = first.client.build(convolution(), knobs=knobs), first.client.upload(ONES)
        assert plan.cache == "miss" and runs_right(first, 3) == "miss"
    assert stat.S_IMODE(first.cache.stat().st_mode) == 0o700
    for folder in (first.cache, *filter(os.path.isdir, first.cache.rglob("*"))):
        folder.chmod(0o500)

    def obey_permissions():  # root would not
        ctypes.CDLL(None).prctl(PR_CAPBSET_DROP, CAP_DAC_OVERRIDE)

    entries = files(first.cache)
    with Server(tmp_path, preexec_fn=obey_permissions) as second:
        reply = infer(second.http, plan.id, [as_json("x", IMAGE), as_json("w", ONES)])
        assert reply.json()["outputs"][0]["data"] == CONVOLVED
        assert runs_right(second, 3) == "disk" and second.metric("hipserve_kernels_compiled_total") == 0
        assert_error(second.http.get(f"/v2/buffers/{buffer.id}"), 410, "buffer_lost")
        assert [runs_right(second, 5) for _ in range(2)] == ["miss", "memory"]
    assert files(first.cache) == entries


def test_two_services_share_a_folder_that_is_damaged_and_takes_no_writes(tmp_path):
    options = "--plan-cache-bytes=1", "--disk-cache-bytes=200KiB"
    with Server(tmp_path, *options) as server, Server(tmp_path, *options) as doomed:

        def fill(server):
            for number in range(40):
                server.http.post("/v2/plans", content=relu(3, name=f"{number:9000}").serialize()).raise_for_status()

        with ThreadPoolExecutor(2) as threads:
            interrupted = threads.submit(fill, doomed)
            eventually(lambda: len(files(server.cache)) > 5)
            doomed.process.kill()
            fill(server)
            assert interrupted.exception()
        assert sum(path.stat().st_size for path in files(server.cache)) <= 200 << 10

        assert [runs_right(server, size) for size in (3, 4, 3, 4)] == ["miss", "miss", "disk", "disk"]
        for path in files(server.cache):
            os.truncate(path, path.stat().st_size // 2)
        assert [runs_right(server, size) for size in (3, 4, 3, 4)] == ["miss", "miss", "disk", "disk"]
        assert any(line["event"] == "cache entry damaged" for line in server.logs())

        for folder in server.cache.iterdir():  # no entry can be written now
            shutil.rmtree(folder)
            folder.touch()
        assert [runs_right(server, size) for size in (3, 4, 3)] == ["miss"] * 3
        assert any(line["event"] == "cache entry not written" for line in server.logs())


def test_plans_for_the_interpreter_stay_off_the_disk(server, client, device_name):
    plan = client.build(relu(4, name=device_name), device=device_name)
    kinds = {path.parts[-3] for path in files(server.cache) if path.name.startswith(plan.id)}
    assert kinds == ({"graphs"} if device_name == "interpreter" else {"graphs", "plans"})
    assert not any(b"@triton.jit" in path.read_bytes() for path in files(server.cache))


def test_any_damage_to_an_entry_is_a_miss(tmp_path):
    cache = DiskCache(tmp_path, 1 << 20)
    cache.put("kernels", "abc", KEY, b"code")
    cache.put("kernels", "abd", KEY, b"other code")
    path, other = sorted(files(tmp_path))
    entry = path.read_bytes()
    flipped = [entry[:at] + bytes([entry[at] ^ 1]) + entry[at + 1 :] for at in range(len(entry))]
    for damaged in (*(entry[:at] for at in range(len(entry))), *flipped, other.read_bytes()):
        path.write_bytes(damaged)
        assert cache.get("kernels", "abc", KEY) is None
    cache.put("kernels", "abc", KEY, b"code")
    assert cache.get("kernels", "abc", KEY) == b"code"


def test_a_write_that_fails_halfway_leaves_the_old_entry_and_nothing_else(tmp_path):
    cache, limits = DiskCache(tmp_path, 1 << 40), resource.getrlimit(resource.RLIMIT_FSIZE)
    cache.put("kernels", "abc", KEY, b"old")
    resource.setrlimit(resource.RLIMIT_FSIZE, (1 << 20, limits[1]))  # as on a full disk
    try:
        cache.put("kernels", "abc", KEY, bytes(2 << 20))
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert cache.get("kernels", "abc", KEY) == b"old" and len(files(tmp_path)) == 1


def test_a_foreign_entry_is_logged_with_what_differs(tmp_path, caplog):
    cache = DiskCache(tmp_path, 1 << 20)
    cache.put("plans", "abc", KEY | {"target": "gfx942"}, b"plan")
    with caplog.at_level("INFO", "hipserve"):
        assert cache.get("plans", "abc", {"triton": "3.7", "target": "gfx942"}) is None
    assert caplog.records[0].fields["differs"] == {"triton": ["3.6", "3.7"]}


def test_the_first_tuning_record_wins(tmp_path):
    cache = DiskCache(tmp_path, 1 << 20)
    for choice in (b"1", b"2"):
        cache.put("tuning", "abc", KEY, choice, replace=False)
    assert cache.get("tuning", "abc", KEY) == b"1" and len(files(tmp_path)) == 1


def test_a_trim_keeps_what_was_used_last_and_removes_abandoned_files(tmp_path):
    cache = DiskCache(tmp_path, 3000)
    for name in ("used", "idle"):
        cache.put("plans", name, KEY, bytes(1000))
    (tmp_path / "plans/us/.0.tmp").touch()
    for path in files(tmp_path):
        os.utime(path, (time.time() - 3600,) * 2)
    cache.get("plans", "used", KEY)
    cache.put("plans", "new", KEY, bytes(1000))
    assert sorted(path.stem for path in files(tmp_path)) == ["new", "used"]


@pytest.mark.parametrize("mode", [0o770, 0o707])
def test_a_folder_that_others_can_write_is_refused(tmp_path, mode):
    tmp_path.chmod(mode)
    with pytest.raises(StartError, match="others can write"):
        DiskCache(tmp_path, 1).open()
    with pytest.raises(hipserve.DeviceUnavailable):
        hipserve.local("cpu", cache_dir=tmp_path)
