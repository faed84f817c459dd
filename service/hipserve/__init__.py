"""hipserve compiles hipDNN graphs and runs them on GPUs."""
