"""`top`: a node or a fleet in the terminal. Only `screen` needs the terminal library."""
