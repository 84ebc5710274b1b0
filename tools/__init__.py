"""The commands, and the HTML report."""
