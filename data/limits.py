"""The limit that reading a record and rendering a chat share."""

RECORD_LIMIT = 48 * 2**20
"""Bytes in one record: parsing takes up to eight times as many. Plain text has no records, and no limit."""
