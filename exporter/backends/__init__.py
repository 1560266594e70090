"""One backend per vendor. A backend only reads."""
