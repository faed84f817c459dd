# After compose.yaml, for NVIDIA GPUs.
services:
  hipserve:
    image: hipserve:cuda
    build:
      args: {FLAVOR: cuda}
    devices: !reset []
    group_add: !reset []
    gpus: all
