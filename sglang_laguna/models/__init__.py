"""What differs from one model family to the next."""
