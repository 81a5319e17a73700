"""One decoder with options, and the pieces that a researcher builds others from."""
