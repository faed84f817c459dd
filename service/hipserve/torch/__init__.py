"""Trains and runs PyTorch models on the service.

`capture` runs a model on tensors without data, `lowering` turns each op that it meets into `values`, and `assembly`
makes one graph of those. A `Program` is that graph's plan, bound to the resident `State`. `Trainer` adds the `update`
to a `ResidentModel`'s gradients, and sends each `batch`.
"""

from hipserve.torch.compiled import Compiled, compile
from hipserve.torch.trainer import Trainer

__all__ = ["Compiled", "Trainer", "compile"]
