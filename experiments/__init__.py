"""Recipes, sweeps, plans and benchmarks."""
