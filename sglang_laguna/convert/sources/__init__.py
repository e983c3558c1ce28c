"""Reading the model that is being converted, and running it a layer at a time."""
