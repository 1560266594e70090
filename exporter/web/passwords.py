"""Basic auth. A good password costs one hash, once; bad ones wait their turn off the event loop."""

from __future__ import annotations

import asyncio
import base64
import hmac
import os
from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor
from weakref import WeakValueDictionary

import bcrypt

# bcrypt looks no further, and the tools that made the hashes cut passwords here.
LONGEST_PASSWORD = 72


class Passwords:
    def __init__(self, users: Mapping[str, str]) -> None:
        self._hashes = {user.encode(errors="replace"): hashed.encode() for user, hashed in users.items()}
        self._secret = os.urandom(32)
        self._proven: dict[bytes, bytes] = {}
        self._hasher = ThreadPoolExecutor(1, "bcrypt")
        self._turns: WeakValueDictionary[str, asyncio.Lock] = WeakValueDictionary()

    async def admit(self, header: str, client: str) -> bool:
        scheme, _, encoded = header.partition(" ")
        try:
            user, _, password = base64.b64decode(encoded).partition(b":")
        except ValueError:
            return False
        if scheme.lower() != "basic":
            return False
        password = password[:LONGEST_PASSWORD]
        proof = hmac.digest(self._secret, password, "sha256")
        if self._is_proven(user, proof):
            return True
        # Each address has one place in the queue, so a flood delays a newcomer by one hash.
        async with self._turns.setdefault(client, asyncio.Lock()):
            if self._is_proven(user, proof):
                return True
            # An unknown user takes as long as a known one.
            hashed = self._hashes.get(user) or next(iter(self._hashes.values()))
            matches = await asyncio.get_running_loop().run_in_executor(
                self._hasher, bcrypt.checkpw, password, hashed
            )
        if matches and user in self._hashes:
            self._proven[user] = proof
            return True
        return False

    def _is_proven(self, user: bytes, proof: bytes) -> bool:
        return hmac.compare_digest(self._proven.get(user, b""), proof)
