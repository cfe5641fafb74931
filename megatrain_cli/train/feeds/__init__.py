"""What each objective gives the training loop."""
