"""What a benchmark measured, and the files that show it."""
