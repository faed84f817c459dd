"""Every distinct convolution of ResNet-50 and matmul of ViT-B/16, in all three directions, at batch 128."""

from benchmarks.kernels.contraction import convolution, matmul


def resnet50():
    """(channels, side, filters, taps, stride)"""
    yield 3, 224, 64, 7, 2
    channels, side = 64, 56
    for width, stride in ((64, 1), (128, 2), (256, 2), (512, 2)):
        yield channels, side, width, 1, 1
        yield width, side, width, 3, stride
        yield channels, side, 4 * width, 1, stride
        channels, side = 4 * width, side // stride
        yield width, side, channels, 1, 1
        yield channels, side, width, 1, 1
        yield width, side, width, 3, 1


for channels, side, filters, taps, stride in dict.fromkeys(resnet50()):
    for direction in ("fprop", "dgrad", "wgrad"):
        name = f"resnet50-{channels}x{side}-{filters}k{taps}s{stride}-{direction}"
        convolution("layers", name, (128, channels, side, side), filters, taps, stride, direction=direction)

TOKENS = 128 * 197
for rows, inputs, outputs in (
    *((TOKENS, *sizes) for sizes in ((768, 2304), (768, 768), (768, 3072), (3072, 768))),
    (128, 768, 1000),
):
    matmul("layers", f"vit-{inputs}-{outputs}-fprop", rows, inputs, outputs, "b")
    matmul("layers", f"vit-{inputs}-{outputs}-dgrad", rows, outputs, inputs)
    matmul("layers", f"vit-{inputs}-{outputs}-wgrad", outputs, rows, inputs, "a")
