"""Device code: Triton functions, HIP sources and NumPy kernels."""
