"""Runs Python code on tensors without data, and records the value of each."""

from hipserve.torch.capture.model import Capture

__all__ = ["Capture"]
