"""Rows that the user's own code makes: a source, a transform, and a DALI graph."""
