"""A trained model in use: loading it, scoring with it and generating from it. It needs no optimizer."""
