"""`health`: whether the node may take work, and clearing what is remembered."""
