"""The scratch folder, and the guards on it and on the output."""
