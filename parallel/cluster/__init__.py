"""Jobs of many processes: finding the others, acting together, stopping, and launching."""
