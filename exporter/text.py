"""Keeps text from users and devices plain text."""


def printable(text: str) -> str:
    """Spells out control characters, so that a device's or a pod's text cannot drive a terminal."""
    return text if text.isprintable() else "".join(c if c.isprintable() else ascii(c)[1:-1] for c in text)


def as_label(name: str) -> str:
    """Spells out bytes that are not UTF-8, so that two such names stay two labels."""
    return name.encode(errors="backslashreplace").decode()
