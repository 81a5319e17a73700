"""Tokens on disk: our own shards, and the token files of other tools."""
