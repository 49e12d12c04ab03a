"""The API key, and the CURVE key of the SDK's socket. No error message may quote a secret."""

import hashlib
import hmac
import os
import re
import tempfile
from contextlib import suppress
from pathlib import Path

import zmq

from .errors import RequestError, StartError
from .sdk import API_KEY_VARIABLE
from .settings import Settings


class Keys:
    """The credentials that a front checks for HTTP and the SDK."""

    def __init__(self, settings: Settings) -> None:
        key = api_key(settings)
        self._digest = None if key is None else _hashed(key)
        self.required = key is not None
        self.curve_public = curve_public(settings)

    def check(self, offered: str) -> None:
        # Digests all have the same length, so the time taken doesn't reveal the key's length.
        if self._digest and not hmac.compare_digest(self._digest, _hashed(offered)):
            raise RequestError("The API key is missing or wrong.", status=401)


def _hashed(key: str) -> bytes:
    return hashlib.sha256(key.encode(errors="surrogatepass")).digest()


def api_key(settings: Settings) -> str | None:
    """The key, or None if none is set.

    An empty key is an error. It comes from a mistake such as an unset shell variable, and must not
    turn authentication off.
    """
    key = os.environ.get(API_KEY_VARIABLE) if settings.api_key is None else settings.api_key
    if key is None:
        return None
    if not isinstance(key, str) or not re.fullmatch("[!-~]+", key.strip()):
        raise StartError(f"--api-key (or {API_KEY_VARIABLE}) must be one word of visible ASCII")
    return key.strip()


def curve_secret(settings: Settings) -> bytes | None:
    """The secret key of the SDK's socket. Its file is created if it doesn't exist."""
    if settings.zmq_curve_key_file is None:
        return None
    if not settings.zmq_endpoint:
        raise StartError("--zmq-curve-key-file needs --zmq-endpoint")
    path = Path(settings.zmq_curve_key_file).expanduser()
    try:
        if not path.exists():
            _write_secret(path)
        secret = path.read_bytes().strip()
        zmq.curve_public(secret)
    except OSError as error:
        raise StartError(f"--zmq-curve-key-file can't be used: {error.strerror}") from None
    except (ValueError, zmq.ZMQError):
        raise StartError("--zmq-curve-key-file must hold 40 characters of Z85") from None
    return secret


def _write_secret(path: Path) -> None:
    """Create the file atomically. Several fronts may try at once, and the first one wins."""
    with tempfile.NamedTemporaryFile(dir=path.parent, buffering=0) as temporary:  # mode 0600
        temporary.write(zmq.curve_keypair()[1] + b"\n")
        with suppress(FileExistsError):
            os.link(temporary.name, path)


def curve_public(settings: Settings) -> str | None:
    """The public key, which clients pass as `server_key`."""
    secret = curve_secret(settings)
    return None if secret is None else zmq.curve_public(secret).decode()
