"""Sealed values. Format 1, which every later version must open:

    0x01 | salt (32 bytes) | ciphertext | tag (16 bytes)

HKDF-SHA256 turns the key and the random salt into an AES-256-GCM key and nonce for this value
alone, so no count of writes wears a key out. The associated data is the format's byte and the
value's place, so an envelope that is moved does not open.
"""

import os
from functools import lru_cache

from cryptography.exceptions import InvalidTag
from cryptography.hazmat.primitives.ciphers.aead import AESGCM
from cryptography.hazmat.primitives.hashes import SHA256
from cryptography.hazmat.primitives.kdf.hkdf import HKDF

_FORMAT = b"\x01"
_SALT_END = 1 + 32


class Unopenable(Exception):
    """The message says why, as in "it was edited"."""


def seal(key: bytes, place: str, value: bytes) -> bytes:
    salt = os.urandom(_SALT_END - 1)
    cipher, nonce = _cipher(key, salt)
    return _FORMAT + salt + cipher.encrypt(nonce, value, _FORMAT + place.encode())


def unseal(key: bytes, place: str, envelope: object) -> bytes:
    if not isinstance(envelope, bytes) or not envelope.startswith(_FORMAT):
        raise Unopenable("it is in no format that this version knows")
    cipher, nonce = _opener(key, envelope[1:_SALT_END])
    try:
        return cipher.decrypt(nonce, envelope[_SALT_END:], _FORMAT + place.encode())
    except InvalidTag:
        raise Unopenable("it was edited, or moved from another place") from None


@lru_cache(maxsize=1024)
def _opener(key: bytes, salt: bytes) -> tuple[AESGCM, bytes]:
    """A record that is read often has its key derived once."""
    return _cipher(key, salt)


def _cipher(key: bytes, salt: bytes) -> tuple[AESGCM, bytes]:
    derived = HKDF(SHA256(), 32 + 12, salt=salt, info=b"gatepost envelope 1").derive(key)
    return AESGCM(derived[:32]), derived[32:]
