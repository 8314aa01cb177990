"""What is wanted, kept for good: policies with their versions, deployments, and the log of changes."""
