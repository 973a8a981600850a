"""What every sample model shares."""
