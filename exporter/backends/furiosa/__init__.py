"""FuriosaAI's RNGD cards."""
