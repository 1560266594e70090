"""The HTTP server and the status page."""

import importlib
import os

# When imported, aiohttp loads the system's certificates for its client, which the server never uses.
# That takes a fifth of the start, and over a MiB.
_given = os.environ.get("SSL_CERT_FILE")
os.environ["SSL_CERT_FILE"] = os.devnull
importlib.import_module("aiohttp")
del os.environ["SSL_CERT_FILE"]
if _given is not None:
    os.environ["SSL_CERT_FILE"] = _given
