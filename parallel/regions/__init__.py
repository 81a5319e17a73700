"""The shard_map regions: the places where collectives are written out by hand."""
