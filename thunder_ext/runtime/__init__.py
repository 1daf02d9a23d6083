"""What every later call runs."""
