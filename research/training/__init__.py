"""The loss, the optimizers and the compiled step."""
