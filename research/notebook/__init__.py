"""Looking at a run from a notebook: tables, plots, its insides, and engines that train together."""
