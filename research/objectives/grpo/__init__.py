"""GRPO: its section of the config, its loss, and the rollouts that are its batches."""
