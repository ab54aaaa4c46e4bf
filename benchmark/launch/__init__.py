"""Running jobs in other processes: on this machine, or through Slurm."""
