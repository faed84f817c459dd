"""The encodings of a graph. Each codec maps bytes to and from a record, which `records` maps to and from a graph."""

import re

from hipserve.errors import InvalidGraph
from hipserve.graph.limits import GraphLimits
from hipserve.graph.wire import json_form, reader
from hipserve.graph.wire.kinds import Record

_JSON_START = re.compile(rb"(\xef\xbb\xbf|\xff\xfe|\0*\xfe\xff)?[\s\0]*+[{\[]")


def decode(data: bytes, limits: GraphLimits) -> Record:
    """A FlatBuffer, an HDGP container or JSON: the content tells which."""
    limits.enforce("max_graph_bytes", len(data), "the graph has {} bytes")
    root = int.from_bytes(data[:4], "little")
    if root % 4 == 0 and 4 <= root < len(data):
        if data[4:8] == b"HDGP":
            data = reader.read(data, "SerializedGraphAndPlan", limits)["graph_blob"]
            if not data:
                raise InvalidGraph("the HDGP container has no graph_blob")
        return reader.read(data, "Graph", limits)
    if _JSON_START.match(data):
        return json_form.read(data, limits)
    raise InvalidGraph(
        f"the {len(data)} bytes that start with {data[:16]!r} are not a whole graph; "
        "send a FlatBuffer Graph with no size prefix, an HDGP container or hipDNN's JSON"
    )
