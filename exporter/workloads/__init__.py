"""Who holds each device."""
