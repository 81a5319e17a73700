"""Tables and figures that show in a terminal and in a notebook. They know nothing of training."""
