"""Raw files to records: finding them, opening them, and a reader for each format."""
