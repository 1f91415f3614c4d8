"""The choice to be made on one target: the formats that are allowed, their costs, and the arrays for a search."""
