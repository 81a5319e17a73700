"""Short examples to copy: ablations to run as scripts, and recipes that extend the model or the objective."""
