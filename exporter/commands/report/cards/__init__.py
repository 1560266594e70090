"""`report --devices`: which cards to send back."""
