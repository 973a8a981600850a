"""What turns plant data into rows that a model can take."""
