"""The fusion compiler. A step's nodes pass through these modules in turn:

claims      which nodes make a step
lower/      each node as statements (`program`, `statement`) over expressions (`expr`, `formats`, `packing`)
inline      cheap producers move into their readers
schedule    statements gather into kernels (`kernel`)
tiling      kernels become tiles on a grid (`grids`)
emit        tiles become Triton source, and `launches` the launches
"""
