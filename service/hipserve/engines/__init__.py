"""Engines turn nodes into kernels. These names are all that a plugin needs."""

from hipserve.engines.contract import Check, Declined, Engine, Knob, Launch, Operand, Slot, Source
from hipserve.engines.dataflow import Dataflow
from hipserve.engines.manager import EngineManager

__all__ = ["Check", "Dataflow", "Declined", "Engine", "EngineManager", "Knob", "Launch", "Operand", "Slot", "Source"]
