"""LoRA: its section of the config, and the model that wraps another in adapters."""
