"""HMAC-SHA256 under a key that signs many messages."""

import hmac


class Mac:
    """`hmac.digest` would set the key up anew for each message, and hand the GIL over as well."""

    def __init__(self, key: bytes) -> None:
        self._keyed = hmac.new(key, digestmod="sha256")

    def of(self, message: bytes) -> str:
        mac = self._keyed.copy()
        mac.update(message)
        return mac.hexdigest()
