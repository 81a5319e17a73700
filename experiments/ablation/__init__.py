"""Sweeps that pair their seeds, and comparisons that tell an effect from noise."""
