"""Digests of the user's own code, which change with what it computes, and not with a comment or a path."""
