"""What a start costs: compiling, opening, hashing and reading."""
