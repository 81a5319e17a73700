"""What is minimized: functions of the model and the batch that return sums and counts."""
