"""From raw text to sharded batches."""
