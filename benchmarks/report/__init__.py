"""Results as tables and charts, beside their targets."""
