"""Trained models: loading, evaluation, generation, and Hugging Face checkpoints in and out."""
