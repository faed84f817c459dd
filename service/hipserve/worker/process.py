"""The process that owns a device. Each handle has a thread and a socket of its own, so no request changes threads."""

import gc
import logging
import mmap
import os
import threading
import time
from typing import NoReturn

import msgspec

from hipserve.errors import HipserveError, Internal, OutOfMemory
from hipserve.logs import log
from hipserve.planner.plan import Trial
from hipserve.runtime import DeviceFault, Handle, HandlePool, open_device
from hipserve.worker.channel import Channel, adopt
from hipserve.worker.executor import Executor
from hipserve.worker.memory import Memory, address_of
from hipserve.worker.messages import Allocate, Done, Free, Layout, Read, Request, Run, Start, Status, Tune, Write
from hipserve.worker.plan_cache import PlanCache
from hipserve.worker.program import Program

encode = msgspec.msgpack.encode


class Worker:
    def __init__(self, start: Start, control: Channel) -> None:
        self.control, self.busy_poll = control, start.busy_poll
        self.latest: Lane | None = None
        self.device = open_device(start.device)
        self.on_host = self.device.target.backend in ("cpu", "interpreter")
        budget = start.memory_bytes or int(self.device.memory().total * (0.5 if self.on_host else 0.9))
        self.plans = PlanCache(Executor(self.device), start.plan_cache_bytes)
        self.memory = Memory(self.device, budget, self.plans.shrink)
        self.staging = mmap.mmap(start.staging, 0)
        self.device.pin(address_of(self.staging), len(self.staging))

    def report(self) -> NoReturn:
        """Give back idle memory, and keep the front process's figures current."""
        pool, last = self.memory.pool, None
        while True:
            # A GPU's memory is slow to get back, and its captures hold the addresses.
            pool.trim(idle_seconds=1 if self.on_host else 10)
            figures = pool.budget, pool.used_bytes, pool.idle_bytes, len(self.plans), self.plans.executor.capture_count
            status = Status(self.device.target.name, self.device.product, *figures)
            if status != last:
                self.control.send(encode(last := status))
            time.sleep(0.1)


class Lane:
    """Serves the operations of one handle, in turn."""

    def __init__(self, worker: Worker, handle: Handle, staging: int) -> None:
        self.worker, self.handle, self.staging = worker, handle, staging
        self.device, self.memory, self.plans = worker.device, worker.memory, worker.plans
        self.started, self.ended = self.device.create_event(), self.device.create_event()

    def serve(self, channel: Channel) -> NoReturn:
        decode = msgspec.msgpack.Decoder(Request).decode
        while True:
            channel.poll(self.worker.busy_poll, lambda: self.worker.latest is self)  # two would fight for the GIL
            message, self.worker.latest = channel.receive(), self
            try:
                done = self.perform(decode(message))
            except DeviceFault as fault:
                fail(self.worker.control, fault)
            except HipserveError as error:
                done = Done(error=(error.code, str(error)))
            except MemoryError:
                done = Done(error=(OutOfMemory.code, f"{self.device.name} ran out of host memory"))
            except Exception as error:
                log("operation failed", logging.ERROR, error, device=self.device.name)
                done = Done(error=(Internal.code, f"the worker of {self.device.name} raised {type(error).__name__}"))
            channel.send(encode(done))

    def perform(self, request: Request) -> Done:
        done, stream = Done(), self.handle.stream
        match request:
            case Run():
                return self.run(request)
            case Write(buffer, offset, nbytes):
                self.device.copy(self.memory.buffers[buffer].address + offset, self.staging, nbytes, stream)
            case Read(buffer, offset, nbytes):
                self.device.copy(self.staging, self.memory.buffers[buffer].address + offset, nbytes, stream)
            case Allocate():
                done.value = self.memory.allocate(request, self.handle)
            case Free(buffer):
                self.memory.free(buffer)
            case Tune(trial, binaries):
                from hipserve.worker.tuner import choose

                done.value = choose(self.device, msgspec.msgpack.decode(trial, type=Trial), binaries)
        self.handle.synchronize()
        return done

    def run(self, request: Run) -> Done:
        plan = self.plans.acquire(request.plan_key)
        if plan is None:
            if request.executable is None:
                return Done(lacks_plan=True)
            plan = self.plans.load(request.plan_key, request.executable)
        try:
            program = plan.programs.get(request.layout_key)
            if program is None:
                if request.layout is None:
                    return Done(lacks_plan=True)
                layout = msgspec.msgpack.decode(request.layout, type=Layout)
                program = Program(plan.loaded, layout, self.memory.buffers)
                plan.remember(request.layout_key, program)
            self.execute(program, request)
        finally:
            self.plans.release(plan)
        return Done(self.device.elapsed(self.started, self.ended) if request.timed else None)

    def execute(self, program: Program, request: Run) -> None:
        device, handle, stream = self.device, self.handle, self.handle.stream
        staged = request.wire is None
        nbytes = program.scratch_bytes + (program.wire_bytes if staged else 0)
        block = self.memory.borrow(nbytes, request.owner, handle) if nbytes else None
        scratch = block.address if block else 0
        try:
            wire = (
                scratch + program.scratch_bytes if request.wire is None else self.memory.buffers[request.wire].address
            )
            split = program.input_bytes
            if staged and split:
                device.copy(wire, self.staging, program.sent_bytes, stream)
            if request.timed:
                device.record(self.started, stream)
            program.enqueue(handle, scratch, wire)
            if request.timed:
                device.record(self.ended, stream)
            if staged and program.wire_bytes > split:
                device.copy(self.staging + split, wire + split, program.wire_bytes - split, stream)
        finally:
            try:
                program.loaded.finish(handle)
            finally:
                if block:
                    self.memory.give_back(block)


def fail(control: Channel, cause: Exception) -> NoReturn:
    control.send(encode(Status(failure=str(cause) or type(cause).__name__)))
    os._exit(1)


def main() -> NoReturn:
    control, *channels = adopt()
    start = msgspec.msgpack.decode(control.receive(), type=Start)
    try:
        worker = Worker(start, control)
        handles = HandlePool(worker.device, len(channels))
        for index, channel in enumerate(channels):
            lane = Lane(worker, handles.acquire(), address_of(worker.staging) + index * start.staging_bytes)
            threading.Thread(target=lane.serve, args=(channel,), daemon=True).start()
        gc.freeze()
        worker.report()
    except Exception as error:
        fail(control, error)


if __name__ == "__main__":
    main()
