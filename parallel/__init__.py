"""Processes, devices and the links between them."""
