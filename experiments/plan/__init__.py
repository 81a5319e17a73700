"""`treadle plan`: what a cluster will do with a config, found by compiling for it."""
