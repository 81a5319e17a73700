"""Starting the ranks of a job: on this machine, over ssh, or through Slurm."""
