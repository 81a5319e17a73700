"""The trainer, and the things that its loop calls."""
