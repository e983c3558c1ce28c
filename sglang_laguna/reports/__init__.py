"""What the commands tell about a checkpoint."""
