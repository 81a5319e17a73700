"""DiLoCo: workers that train apart, and meet once a round (Douillard and others, 2023)."""
