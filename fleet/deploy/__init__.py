"""What an operator deploys Fleet with."""
