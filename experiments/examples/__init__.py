"""Short ablations to copy. Each is a script that takes key=value arguments, such as data.train=PATH."""
