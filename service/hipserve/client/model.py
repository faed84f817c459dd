"""Plans and bindings, as a client runs them."""

import re
import weakref
from collections.abc import Mapping, Sequence
from concurrent.futures import Future
from functools import lru_cache, partial
from typing import TYPE_CHECKING, Any

import msgspec
import numpy as np

from hipserve.client.buffer import Buffer
from hipserve.client.layout import Layout, as_array, data_type_of, raw_bytes
from hipserve.client.transport import Part, Reply
from hipserve.errors import InvalidGraph, InvalidRequest, UnknownPlan
from hipserve.graph import Tensor
from hipserve.graph.spelling import quote
from hipserve.protocol import (
    DATA_TYPES,
    JSON_LENGTH,
    JSON_LENGTH_HEADER,
    BindingInfo,
    Bound,
    InferReply,
    PlanInfo,
    TensorInfo,
)

if TYPE_CHECKING:
    from hipserve.client.client import Client

Key = str | int | Tensor | TensorInfo
REBUILDS = 3  # behind a load balancer, the next request may reach another replica again
encode = msgspec.json.Encoder().encode
decode_reply = lru_cache(64)(msgspec.json.Decoder(InferReply).decode)


def spelled(key: Key) -> str:
    return key if isinstance(key, str) else f"uid:{getattr(key, 'uid', key)}"


class Outputs(dict[str, Any]):
    """Arrays, or the buffers that were given as `out`, by name. A uid or a tensor finds them too."""

    __slots__ = ("_ports", "_reply")

    def __init__(self, ports: Mapping[str, TensorInfo], reply: Reply) -> None:
        self._ports, self._reply = ports, reply.headers

    def __missing__(self, key: Key) -> Any:
        if (port := self._ports.get(spelled(key))) is None or port.name not in self:
            raise KeyError(key)
        return self[port.name]

    @property
    def timings(self) -> dict[str, float]:
        """The service's seconds: `queue`, `run`, `total`, and with `timed` the `device`'s own."""
        found = re.findall(r"(\w+);dur=([0-9.]+)", self._reply.get(b"server-timing", b"").decode())
        return {name: float(milliseconds) / 1000 for name, milliseconds in found}


class Model:
    def __init__(self, client: "Client", info: PlanInfo | BindingInfo, device: str | None, writes: bool) -> None:
        self._client, self.device, self._writes = client, device, writes
        self.id, self.inputs, self.outputs = info.id, info.inputs, info.outputs
        self._parameters: dict[str, Any] = {"binary_data_output": True}
        self._layouts: dict[str, Layout] = {}
        ports = self.inputs + self.outputs
        self._ports = {port.name: port for port in ports} | {f"uid:{port.uid}": port for port in ports}

    def tensor(self, key: Key) -> TensorInfo:
        """An input or output that is not bound, as `like` takes it."""
        if (port := self._ports.get(spelled(key))) is None:
            raise InvalidRequest(f"the plan has no unbound input or output {quote(spelled(key))}")
        return port

    def execute(
        self,
        inputs: Mapping[Any, Any] = {},
        out: Mapping[Any, Buffer] = {},
        *,
        queue_timeout: float | None = None,
        sequence: int | None = None,
        timed: bool = False,
    ) -> Outputs:
        """An input is an array, a number or a buffer. Outputs come back as arrays, but for those in `out`."""
        if not hasattr(inputs, "items"):
            raise TypeError(f'inputs go by name, as in {{"x": array}}, not as {type(inputs).__name__}')
        parts: list[Part] = [b""]
        request: dict[str, Any] = {
            "inputs": [self._input(key, value, parts) for key, value in inputs.items()],
            "parameters": self._parameters,
        }
        written = {self.tensor(key).name: buffer for key, buffer in out.items()}
        if written:
            request["outputs"] = [
                *({"name": name, "parameters": self._region(name, buffer)} for name, buffer in written.items()),
                *({"name": port.name} for port in self.outputs if port.name not in written),
            ]
        if queue_timeout is not None or sequence is not None or timed:
            timeout = 0 if queue_timeout is None else max(round(queue_timeout * 1e6), 1)
            request["parameters"] = self._parameters | {"timeout": timeout, "sequence": sequence, "timed": timed}
        parts[0] = encode(request)
        resend = sequence is not None or not (written or self._writes)
        headers = {JSON_LENGTH: str(len(parts[0]))}
        reply = self._post(f"/v2/models/{self.id}/infer", parts, headers, resend, retry=queue_timeout is None)

        outputs, body = Outputs(self._ports, reply), reply.body
        position = int(reply.headers.get(JSON_LENGTH_HEADER, len(body)))
        for tensor in decode_reply(bytes(body[:position])).outputs:
            if (nbytes := tensor.parameters.binary_data_size) is None:
                outputs[tensor.name] = written[tensor.name]
                continue
            array = np.ndarray(tensor.shape, DATA_TYPES[tensor.datatype].numpy, body, position)
            outputs[tensor.name] = array if array.flags.aligned else array.copy()
            position += nbytes
        return outputs

    def submit(self, inputs: Mapping[Any, Any] = {}, out: Mapping[Any, Buffer] = {}, **options: Any) -> Future[Outputs]:
        """`execute` in the background. Leave its arrays as they are until the future is done."""
        writes = bool(out) or self._writes or options.get("sequence") is not None
        return self._client.pipeline.submit(partial(self.execute, dict(inputs), dict(out), **options), writes)

    def bind(self, buffers: Mapping[Any, Buffer]) -> "Binding":
        """A model of the other tensors. A request to it costs the same however many are bound."""
        ports = [(self.tensor(key), buffer) for key, buffer in buffers.items()]
        for port, buffer in ports:
            self._region(port.name, buffer)
        body = encode({port.name: Bound(buffer.id, buffer.offset) for port, buffer in ports})
        info = msgspec.json.decode(self._post(f"/v2/plans/{self.id}/bindings", [body]).body, type=BindingInfo)
        writes = self._writes or len(info.outputs) < len(self.outputs)
        return Binding(self, info, [buffer for _, buffer in ports], writes)

    def _post(self, target: str, parts: Sequence[Part], *options: Any, **more: Any) -> Reply:
        return self._client.session.request("POST", target, parts, *options, **more)

    def _input(self, key: Key, value: Any, parts: list[Part]) -> dict[str, Any]:
        name = spelled(key)
        if isinstance(value, Buffer):
            port = self.tensor(name)
            return {
                "name": name,
                "datatype": port.datatype,
                "shape": port.shape,
                "parameters": self._region(name, value),
            }
        if isinstance(value, int | float | np.generic) and name in self._ports:
            value = _scalar(value, self._ports[name])
        array = as_array(value)
        datatype = data_type_of(array.dtype).protocol
        parts.append(raw_bytes(array))
        return {
            "name": name,
            "datatype": datatype,
            "shape": array.shape,
            "parameters": {"binary_data_size": array.nbytes},
        }

    def _layout(self, name: str) -> Layout:
        return self._layouts.get(name) or self._layouts.setdefault(name, Layout.of(self._ports[name]))

    def _region(self, name: str, buffer: Buffer) -> dict[str, Any]:
        if not isinstance(buffer, Buffer):
            raise InvalidRequest(f"tensor {quote(name)} needs a Buffer from upload() or empty(), not {type(buffer)}")
        if buffer.layout and buffer.layout != (layout := self._layout(name)):
            raise InvalidRequest(
                f"tensor {quote(name)} is {layout}, but its buffer holds {buffer.layout}; make it with like=that tensor"
            )
        return {
            "shared_memory_region": buffer.id,
            "shared_memory_offset": buffer.offset,
            "shared_memory_byte_size": buffer.nbytes,
        }


def _scalar(value: Any, port: TensorInfo) -> np.ndarray:
    data_type = DATA_TYPES[port.datatype]
    try:
        number = data_type.convert(value.item() if isinstance(value, np.generic) else value)
    except InvalidGraph as error:
        raise InvalidRequest(f"input {quote(port.name)}: {error}") from None
    return np.full((1,) * len(port.shape), number, data_type.numpy)


class Plan(Model):
    """It keeps its graph, and posts it again wherever the service has lost the plan."""

    def __init__(self, client: "Client", graph: bytes, query: str, device: str | None) -> None:
        self._build = partial(client.session.post, f"/v2/plans?{query}", graph, PlanInfo)
        self.info: PlanInfo = self._build()
        super().__init__(client, self.info, self.info.device, writes=False)
        self.target, self.cache, self.steps = self.info.target, self.info.cache, self.info.steps
        self.workspace_bytes = self.info.workspace_bytes
        if device is not None:
            self._parameters["device"] = device

    def __str__(self) -> str:
        where = f"plan {self.id} on {self.device} ({self.target})"
        lines = [f"{where}, cache {self.cache}, workspace {self.workspace_bytes} bytes"]
        for number, step in enumerate(self.steps):
            kernels = ", ".join(kernel.name for kernel in step.kernels)
            lines.append(f"  {number}. {step.engine}: {' + '.join(step.ops)} ({kernels})")
        return "\n".join(lines)

    def _post(self, target: str, parts: Sequence[Part], *options: Any, **more: Any) -> Reply:
        for _ in range(REBUILDS):
            try:
                return super()._post(target, parts, *options, **more)
            except UnknownPlan:
                self._build()
        return super()._post(target, parts, *options, **more)


class Binding(Model):
    """It keeps its buffers alive, and ends when one is freed."""

    def __init__(self, parent: Model, info: BindingInfo, buffers: Sequence[Buffer], writes: bool) -> None:
        super().__init__(parent._client, info, buffers[0].device, writes)
        self._holds = parent, buffers
        weakref.finalize(self, parent._client.keeper.abandoned.append, f"/v2/plans/{self.id}")
