"""The graph as its users see it: built or decoded, validated, and encoded."""

from __future__ import annotations

import hashlib

import msgspec

from hipserve.graph import wire
from hipserve.graph.limits import DEFAULT_LIMITS, GraphLimits
from hipserve.graph.node import Node
from hipserve.graph.op_methods import OpMethods
from hipserve.graph.tensor import Tensor
from hipserve.graph.validation import Structure, validate
from hipserve.graph.wire import json_form, records, writer


class Graph(OpMethods):
    def validate(self) -> Graph:
        """Fill in what was left unset, and raise InvalidGraph at the first contradiction."""
        self._structure = None
        self._structure = validate(self)
        return self

    @property
    def ordered(self) -> list[Node]:
        """The nodes in topological order, as close to the posted order as that allows."""
        return self._valid().ordered

    @property
    def inputs(self) -> list[Tensor]:
        return self._valid().inputs

    @property
    def outputs(self) -> list[Tensor]:
        return self._valid().outputs

    def label(self, tensor: Tensor) -> str:
        """How requests address a tensor: by its name, or as "uid:7" if that is empty or repeated."""
        return self._valid().labels[tensor]

    @classmethod
    def deserialize(cls, data: bytes | str, limits: GraphLimits = DEFAULT_LIMITS) -> Graph:
        """Decode and validate a FlatBuffer, an HDGP container or hipDNN's JSON."""
        graph = cls()
        content = data.encode(errors="surrogatepass") if isinstance(data, str) else b"".join([data])  # no path, no int
        records.fill(graph, wire.decode(content, limits), limits)
        return graph.validate()

    def serialize(self, container: bool = False) -> bytes:
        """The FlatBuffer, bare or in an HDGP container."""
        data = writer.write(records.from_graph(self.validate()), "Graph")
        if container:
            return writer.write({"graph_blob": data, "plan_blob": None}, "SerializedGraphAndPlan", b"HDGP")
        return data

    def to_json(self) -> str:
        return json_form.write(records.from_graph(self.validate()))

    def digest(self) -> str:
        """A hash of the content, whatever its encoding and `id`."""
        self._valid()
        return hashlib.sha256(msgspec.msgpack.encode(records.from_graph(self) | {"id": None})).hexdigest()

    def _valid(self) -> Structure:
        self._structure = self._structure or validate(self)
        return self._structure
