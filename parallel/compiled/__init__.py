"""Compiling for a cluster that is not there, and reading what the compiler made."""
