"""Which tokens make which batch. All of it is a pure function of seed and position."""
