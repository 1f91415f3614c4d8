"""What is learned of the float model from the data, before any search."""
