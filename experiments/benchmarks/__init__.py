"""What `treadle bench` measures, each beside its baseline."""
