"""The Python client of the service."""

from hipserve.client.buffer import Buffer
from hipserve.client.client import Client
from hipserve.client.model import Binding, Outputs, Plan
from hipserve.client.private import local

__all__ = ["Binding", "Buffer", "Client", "Outputs", "Plan", "local"]
