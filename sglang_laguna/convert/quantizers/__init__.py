"""From matrices and Hessians to codes. Nothing here knows a model or a file."""
