"""The doors' secrets. No message here may quote one."""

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
    """What guards the doors."""

    def __init__(self, settings: Settings) -> None:
        key = api_key(settings)
        self._digest = None if key is None else _hashed(key)
        self.required = key is not None
        self.curve_public = curve_public(settings)

    def check(self, offered: str) -> None:
        # Digests have one length, so the time taken doesn't tell the key's either.
        if self._digest and not hmac.compare_digest(self._digest, _hashed(offered)):
            raise RequestError("The API key is missing or wrong.", status=401)


def _hashed(key: str) -> bytes:
    return hashlib.sha256(key.encode(errors="surrogatepass")).digest()


def api_key(settings: Settings) -> str | None:
    """An empty key is a mistake, such as an unset shell variable, and must not open the doors."""
    key = os.environ.get(API_KEY_VARIABLE) if settings.api_key is None else settings.api_key
    if key is None:
        return None
    if not isinstance(key, str) or not re.fullmatch("[!-~]+", key.strip()):
        raise StartError(f"--api-key (or {API_KEY_VARIABLE}) must be one word of visible ASCII")
    return key.strip()


def curve_secret(settings: Settings) -> bytes | None:
    """The SDK door's secret key. Its file is made if there is none."""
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
    """Fronts start together, so the file appears whole, and the first one stays."""
    with tempfile.NamedTemporaryFile(dir=path.parent, buffering=0) as draft:  # for its owner only
        draft.write(zmq.curve_keypair()[1] + b"\n")
        with suppress(FileExistsError):
            os.link(draft.name, path)


def curve_public(settings: Settings) -> str | None:
    """What clients give as `server_key`."""
    secret = curve_secret(settings)
    return None if secret is None else zmq.curve_public(secret).decode()
