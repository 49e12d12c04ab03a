"""Reads an image's file from a URL, if the operator has allowed its host or its folder."""

import asyncio
import os
import stat
import urllib.request
from pathlib import Path

import aiohttp
from yarl import URL

from ....protocol.errors import RequestError
from ....protocol.sdk import MAX_BODY_BYTES
from ....protocol.settings import Settings

FETCH_SECONDS = 10
MAX_REDIRECTS = 5
MAX_URL_CHARS = 16384

_REDIRECTS = (301, 302, 303, 307, 308)
_TOO_LARGE = f"is over the limit of {MAX_BODY_BYTES} bytes."


class ImageFetcher:
    """Its errors are the rest of a sentence about the image."""

    def __init__(self, settings: Settings) -> None:
        self._hosts = {
            URL(f"//{each}").raw_authority.lower() for each in settings.allowed_media_domains
        }
        folder = settings.allowed_local_media_path
        self._folder = Path(folder).expanduser().resolve() if folder else None
        self._session: aiohttp.ClientSession | None = None

    async def fetch(self, address: str) -> bytes:
        try:
            if len(address) > MAX_URL_CHARS or not (url := URL(address)).scheme:
                raise ValueError
        except ValueError:
            raise RequestError("must be a URL, such as data:image/png;base64,…") from None
        try:
            async with asyncio.timeout(FETCH_SECONDS):
                if url.scheme == "file":
                    return await asyncio.to_thread(self._read_file, url)
                return await self._download(url)
        except TimeoutError:
            raise RequestError(f"could not be read within {FETCH_SECONDS} s.") from None
        except (aiohttp.ClientError, ValueError) as error:
            raise RequestError(f"could not be fetched ({type(error).__name__}).") from None

    async def close(self) -> None:
        if self._session:
            await self._session.close()

    async def _download(self, url: URL) -> bytes:
        for _ in range(1 + MAX_REDIRECTS):
            self._check_host(url)
            self._session = self._session or aiohttp.ClientSession(
                headers={"Accept-Encoding": "identity", "User-Agent": "stretto"},
                cookie_jar=aiohttp.DummyCookieJar(),  # or one caller's would go with another's
                auto_decompress=False,
            )
            async with self._session.get(url, allow_redirects=False) as response:
                if response.status in _REDIRECTS and "Location" in response.headers:
                    url = url.join(URL(response.headers["Location"]))
                    continue
                if response.status != 200:
                    raise RequestError(f"could not be fetched: HTTP status {response.status}.")
                data = bytearray()
                async for piece in response.content.iter_any():
                    data += piece
                    if len(data) > MAX_BODY_BYTES:
                        raise RequestError(_TOO_LARGE)
                return bytes(data)
        raise RequestError(f"is redirected more than {MAX_REDIRECTS} times.")

    def _check_host(self, url: URL) -> None:
        if url.scheme not in ("http", "https"):
            raise RequestError(f"has a {url.scheme[:32]} URL, from which nothing is fetched.")
        host = (url.host_subcomponent or "").lower()
        if not self._hosts & {host, f"{host}:{url.port}"}:
            raise RequestError(
                f"is on {host[:256]}, which --allowed-media-domains doesn't list. Send it as a "
                "data URL."
            )

    def _read_file(self, url: URL) -> bytes:
        path = Path(os.path.realpath(urllib.request.url2pathname(url.raw_path)))
        is_local = url.host in (None, "", "localhost")
        if not (self._folder and is_local and path.is_relative_to(self._folder)):
            raise RequestError("is a file outside --allowed-local-media-path.")
        try:
            # Opening a named pipe would otherwise wait for its writer.
            with open(
                path, "rb", opener=lambda p, flags: os.open(p, flags | os.O_NONBLOCK)
            ) as file:
                if not stat.S_ISREG(os.fstat(file.fileno()).st_mode):
                    raise RequestError("is not a regular file.")
                data = file.read(MAX_BODY_BYTES + 1)
        except OSError as error:
            raise RequestError(f"can't be read: {error.strerror}.") from None
        if len(data) > MAX_BODY_BYTES:
            raise RequestError(_TOO_LARGE)
        return data
