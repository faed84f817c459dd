"""Attention a tile of scores at a time, with an online softmax.

Every function takes `P`, a tuple of the launch's pointers, and is specialised by constants from `problem`: `C` says
what to compute, `T` how to tile it, and `X` where one tensor lies. b, h, i, j index batch, head, query and key.
"""
