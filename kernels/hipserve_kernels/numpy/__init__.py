"""The CPU kernels, one function for each node type.

A kernel takes a node's fields by name: tensors as arrays of their own type and strides, enums as their names, and
`dtype`, the type to compute in. It fills the outputs and ignores the fields that do not change its result.
"""

import json
from collections.abc import Callable, Sequence

import numpy as np

from hipserve_kernels.numpy import (
    attention,
    convolution,
    custom,
    matmul,
    norms,
    pointwise,
    pooling,
    quantize,
    reduction,
)
from hipserve_kernels.numpy.memory import Place

KERNELS: dict[str, Callable[..., None]] = {
    "Batchnorm": norms.batchnorm,
    "BatchnormBackward": norms.batchnorm_backward,
    "BatchnormInference": norms.batchnorm_inference,
    "BatchnormInferenceVarianceExt": norms.batchnorm_inference_variance,
    "BlockScaleDequantize": quantize.dequantize,
    "BlockScaleQuantize": quantize.quantize,
    "Concat": custom.concat,
    "ConvolutionBwd": convolution.data_gradient,
    "ConvolutionFwd": convolution.forward,
    "ConvolutionWrw": convolution.weight_gradient,
    "Copy": custom.copy,
    "Gather": custom.gather,
    "Layernorm": norms.layernorm,
    "LayernormBackward": norms.layernorm_backward,
    "Matmul": matmul.matmul,
    "MoeGroupedMatmul": matmul.moe,
    "MoeGroupedMatmulBwd": matmul.moe_backward,
    "Pointwise": pointwise.pointwise,
    "RMSNorm": norms.rmsnorm,
    "RMSNormBackward": norms.rmsnorm_backward,
    "Random": custom.random,
    "Reduction": reduction.reduction,
    "ResampleBwd": pooling.backward,
    "ResampleFwd": pooling.forward,
    "ScatterAdd": custom.scatter_add,
    "Sdpa": attention.forward,
    "SdpaBackward": attention.backward,
    "View": custom.view,
}


def call(description: bytes) -> Callable[[Sequence[int]], None]:
    """Turn the JSON description of a launch into a function of its arguments, which are host addresses.

    `tensors` maps a field to the keywords of a `Place`, or to a list of them.
    """
    launch = json.loads(description)
    kernel = KERNELS[launch["kernel"]]
    attributes = launch["attributes"] | {"dtype": np.dtype(launch["dtype"])}
    places = {name: Place(**place) for name, place in launch["tensors"].items() if isinstance(place, dict)}
    lists = {name: [Place(**p) for p in group] for name, group in launch["tensors"].items() if isinstance(group, list)}
    ragged = {name: place for name, place in places.items() if place.ragged}
    staged = {name: place for name, place in places.items() if place.staged and place.written}

    @np.errstate(all="ignore")
    def run(addresses: Sequence[int]) -> None:
        arrays = {name: place.read(addresses) for name, place in places.items()}
        others: dict[str, object] = {name: [place.read(addresses) for place in group] for name, group in lists.items()}
        if ragged:
            others["ragged"] = {name: place.batches(addresses) for name, place in ragged.items()}
        kernel(**arrays, **others, **attributes)
        for name, place in staged.items():
            place.write(addresses, arrays[name])

    return run
