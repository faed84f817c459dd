"""An inference request, checked against its model. One that differs only in its data is not checked again."""

import json
from collections.abc import Sequence
from time import perf_counter
from typing import Any, NamedTuple

import msgspec

from hipserve.api.buffers import Buffer, Reservation, numbers
from hipserve.api.models import Model, listed
from hipserve.api.placement import overwritten_inputs, place
from hipserve.errors import InvalidRequest
from hipserve.graph.spelling import quote
from hipserve.planner.plan import Port
from hipserve.protocol import STANDARD_TYPES, InferRequest, InferTensor, RequestedOutput, wire_bytes
from hipserve.worker.messages import WIRE, Layout, Place, aligned

CALLS_PER_MODEL = 256


class Sent(NamedTuple):
    """An input whose bytes come with the request."""

    nbytes: int
    offset: int | None  # in the wire; None for a baked scalar, whose value is ignored
    binary: bool


class Returned(NamedTuple):
    """An output whose bytes go with the reply."""

    nbytes: int
    offset: int  # from the wire's first output
    binary: bool
    entry: dict[str, Any]  # of the reply's `outputs`


class Call:
    @staticmethod
    def of(model: Model, request: InferRequest, buffers: Reservation) -> "Call":
        parameters = request.parameters
        options = parameters.binary_data_output, parameters.as_uint8, parameters.sequence is None
        key = buffers.owner, request.inputs, request.outputs, options
        call = model.calls.get(key)
        if call is None or not call.is_current():
            call = model.calls[key] = Call(model, request, buffers)
            if len(model.calls) > CALLS_PER_MODEL:
                model.calls.popitem(last=False)
        return call

    def __init__(self, model: Model, request: InferRequest, buffers: Reservation) -> None:
        self._model, self._buffers = model, buffers
        self._placements = dict(model.bound)
        self._places: dict[int, Place] = {}
        self._named_buffers: set[Buffer] = set()
        self.wire_bytes = 0
        self.sent = [sent for tensor in request.inputs if (sent := self._add_input(tensor))]
        given = self._places.keys() | self._placements.keys()
        if missing := [port.name for position, port in enumerate(model.plan.inputs) if position not in given]:
            raise InvalidRequest(f"the request lacks the input{'s' * (len(missing) > 1)} {listed(missing)}")
        self.input_bytes = self.wire_bytes
        self.entries: list[dict[str, object]] = []
        self.returned = self._add_outputs(request)

        self.output_bytes = self.returned[-1].offset + self.returned[-1].nbytes if self.returned else 0
        self.binary_input_bytes = sum(sent.nbytes for sent in self.sent if sent.binary)
        self.binary_output_bytes = sum(returned.nbytes for returned in self.returned if returned.binary)
        self.json_outputs = [returned for returned in self.returned if not returned.binary]
        self.reply_json = json.dumps({"model_name": model.id, "outputs": self.entries}, separators=(",", ":")).encode()
        placements, inputs = self._placements, len(model.plan.inputs)
        state: set[object] = set() if request.parameters.sequence is None else {model.id}  # a binding's last step
        self.touches = state.union(buffer for buffer, _ in placements.values())
        self.writes = state.union(buffer for position, (buffer, _) in placements.items() if position >= inputs)
        self._places |= {position: Place(buffer.number, offset) for position, (buffer, offset) in placements.items()}
        places = tuple(self._places.get(position) for position in range(len(model.ports)))
        end = max((sent.offset + sent.nbytes for sent in self.sent if sent.offset is not None), default=0)
        layout = Layout(places, overwritten_inputs(model.plan, placements), end, self.input_bytes, self.wire_bytes)
        self.layout, self.layout_key, self.is_new = msgspec.msgpack.encode(layout), next(numbers), True
        del self._model, self._buffers, self._placements, self._places

    def is_current(self) -> bool:
        return all(buffer.alive for buffer in self._named_buffers)

    def renew_buffers(self) -> None:
        now = perf_counter()
        for buffer in self._named_buffers:
            buffer.used = now

    def join_reply(self, head: bytes, outputs: bytes) -> bytes:
        """`head`, then the outputs without the gaps between them."""
        return b"".join([head, *[outputs[offset : offset + nbytes] for nbytes, offset, _, _ in self.returned]])

    def _add_input(self, tensor: InferTensor) -> Sent | None:
        name, parameters = quote(tensor.name), tensor.parameters
        ways = (tensor.data, parameters.binary_data_size, parameters.shared_memory_region)
        if sum(way is not None for way in ways) != 1:
            raise InvalidRequest(f"input {name} needs just one of data, binary_data_size and shared_memory_region")
        binary = parameters.binary_data_size is not None
        if tensor.name in self._model.baked and tensor.name not in self._model.positions:
            in_buffer = parameters.shared_memory_region is not None
            return None if in_buffer else Sent(parameters.binary_data_size or 0, None, binary)
        position, port = self._port(tensor, is_input=True)
        datatype = port.data_type.protocol
        if tensor.datatype != datatype and (tensor.datatype != "UINT8" or datatype in STANDARD_TYPES):
            raise InvalidRequest(f"input {name} has the datatype {quote(tensor.datatype)}; the plan takes {datatype}")
        if tensor.shape != port.dims:
            raise InvalidRequest(f"input {name} has the shape {[*tensor.shape[:64]]}; the plan takes {[*port.dims]}")
        if self._bind(tensor, position):
            return None
        nbytes = wire_bytes(port.data_type, port.dims)
        if binary and parameters.binary_data_size != nbytes:
            raise InvalidRequest(
                f"input {name} has a binary_data_size of {parameters.binary_data_size}; it takes {nbytes}"
            )
        return Sent(nbytes, self._put_on_wire(position, nbytes), binary)

    def _add_outputs(self, request: InferRequest) -> list[Returned]:
        model, options = self._model, request.parameters
        outputs: Sequence[RequestedOutput] = request.outputs or [
            RequestedOutput(port.name)
            for position, port in enumerate(model.plan.outputs, len(model.plan.inputs))
            if position not in model.bound
        ]
        wanted = []
        for output in outputs:
            position, port = self._port(output, is_input=False)
            datatype, parameters = port.data_type.protocol, output.parameters
            if parameters.classification:
                raise InvalidRequest(f"output {quote(output.name)} asks for a classification, which is not offered")
            as_uint8 = options.as_uint8 and datatype not in STANDARD_TYPES
            entry: dict[str, object] = {
                "name": output.name,
                "datatype": "UINT8" if as_uint8 else datatype,
                "shape": port.dims,
            }
            self.entries.append(entry)
            if self._bind(output, position):
                entry["parameters"] = msgspec.to_builtins(msgspec.structs.replace(parameters, binary_data=None))
                continue
            nbytes = wire_bytes(port.data_type, port.dims)
            if binary := options.binary_data_output if parameters.binary_data is None else parameters.binary_data:
                entry["parameters"] = {"binary_data_size": nbytes}
            self._places[position] = Place(WIRE, 0)
            wanted.append((binary, position, nbytes, entry))
        wanted.sort(key=lambda output: output[0])  # those in the JSON are needed first
        return [
            Returned(nbytes, self._put_on_wire(position, nbytes) - self.input_bytes, binary, entry)
            for binary, position, nbytes, entry in wanted
        ]

    def _port(self, tensor: InferTensor | RequestedOutput, is_input: bool) -> tuple[int, Port]:
        position = self._model.position(tensor.name, is_input)
        if position in self._places or position in self._placements:
            raise InvalidRequest(f"the request names tensor {quote(tensor.name)} twice")
        return position, self._model.ports[position]

    def _bind(self, tensor: InferTensor | RequestedOutput, position: int) -> bool:
        parameters, model = tensor.parameters, self._model
        if parameters.shared_memory_region is None:
            return False
        buffer = self._buffers.find(parameters.shared_memory_region)
        offset, nbytes = parameters.shared_memory_offset, parameters.shared_memory_byte_size
        self._placements[position] = place(model.ports[position], buffer, offset, model.device.name, nbytes)
        self._named_buffers.add(buffer)
        return True

    def _put_on_wire(self, position: int, nbytes: int) -> int:
        offset = self.wire_bytes
        self._places[position] = Place(WIRE, offset)
        self.wire_bytes += aligned(nbytes)
        return offset
