"""For objectives whose batches the model writes: their keys, episodes, and calls of the user's code."""
