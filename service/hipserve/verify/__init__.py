"""Checks an engine against the float64 reference: inputs to run it on, graphs to run, and a judge of its outputs."""

from hipserve.engines.numpy import reference
from hipserve.verify.inputs import random_inputs
from hipserve.verify.suite import suite
from hipserve.verify.tolerance import Mismatch, compare, error

__all__ = ["Mismatch", "compare", "error", "random_inputs", "reference", "suite"]
