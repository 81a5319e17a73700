"""Records to token shards, on every core of every host."""
