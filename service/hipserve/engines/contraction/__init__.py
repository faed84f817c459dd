"""Matmul, MoE and convolution. Each is a sum of products, run by one main loop of the fusion compiler."""
