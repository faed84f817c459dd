"""The graph as its users see it: built or decoded, validated, and encoded."""

from __future__ import annotations

from hipserve.graph.node import Node
from hipserve.graph.op_methods import OpMethods
from hipserve.graph.tensor import Tensor
from hipserve.graph.validation import Structure, validate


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

    def _valid(self) -> Structure:
        self._structure = self._structure or validate(self)
        return self._structure
