"""Triton functions."""
