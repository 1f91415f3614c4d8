"""Build files and measure them, until one meets the budgets and goals."""
