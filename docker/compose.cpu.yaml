# After compose.yaml, for a node with no GPU.
services:
  hipserve:
    image: hipserve:cpu
    build:
      args: {FLAVOR: cpu}
    devices: !reset []
    group_add: !reset []
