"""What each step costs in each format, and the timings that a profile carries."""
