"""Device code: Triton functions, HIP sources and NumPy kernels."""


class BadIndex(Exception):
    """A tensor holds a value that a kernel cannot use, such as an index out of range."""
