"""Work meters: what a run really did."""
