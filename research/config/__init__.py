"""The config of a run, and the machinery that reads, checks and stores any of its sections."""
