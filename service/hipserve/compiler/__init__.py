"""From a posted graph to a compiled plan, in pools of processes and through the disk cache."""
