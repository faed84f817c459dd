"""Kernels beside PyTorch's, on one GPU: python -m benchmarks.kernels --help"""
