"""HIP C++ sources. They keep to what hiprtc and NVRTC both know without a header."""

from importlib import resources


def read(name: str) -> str:
    return resources.files(__name__).joinpath(f"{name}.hip").read_text()
