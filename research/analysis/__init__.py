"""What looks at a run and never trains one, and the notebook's engines."""
