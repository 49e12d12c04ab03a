"""Lays out a prompt's images: the tokens that stand for each, as transformers' processors do."""

import hashlib
import itertools
from collections.abc import Iterable, Mapping
from typing import NamedTuple

import numpy as np

from ....protocol.errors import RequestError
from ....protocol.settings import EngineConfig
from ....protocol.vision import ImageSpan, VisionSpec
from ..request import (
    GenerationRequest,
    ImageLayout,
    ImagePart,
    ImagesNeeded,
    ImageSource,
    Prompt,
    naming_prompt,
)
from .prompts import PromptEncoder
from .templates import IMAGE_MARK

DEFAULT_IMAGES = 100  # in one prompt
MAX_IMAGES = 1024  # distinct ones, in one request

_TILE_EDGE = "<fake_token_around_image>"  # Idefics3's


class ImagePrompt(NamedTuple):
    token_ids: np.ndarray
    spans: tuple[ImageSpan, ...]


class ImagePrompts:
    def __init__(self, spec: VisionSpec, settings: EngineConfig, encoder: PromptEncoder) -> None:
        self._spec, self._encoder = spec, encoder
        self._limit = (settings.limit_mm_per_prompt or {}).get("image", DEFAULT_IMAGES)
        self._margin = "\n\n" if spec.family == "gemma3" else ""  # of text around an image

    def require(
        self, requests: Iterable[GenerationRequest], known: Mapping[bytes, ImageLayout]
    ) -> None:
        """Give each image its layout. Raises `ImagesNeeded`, for all at once, if any is unknown."""
        needed: dict[bytes, ImageSource] = {}
        for request in requests:
            images, salt, field = request.images(), request.cache_salt, request.image_field
            if len(images) > self._limit:
                with naming_prompt(request.prompt_index):
                    raise RequestError(
                        f"`{field}` has {len(images)} images, and a prompt may have {self._limit} "
                        "(--limit-mm-per-prompt).",
                        field,
                    )
            where = field if request.prompt_index is None else f"{field}[{request.prompt_index}]"
            for number, image in enumerate(images, 1):
                key = hashlib.sha256(f"{len(salt)} {salt}{image.url}".encode()).digest()
                if key in known:
                    image.layout = known[key]
                else:
                    name = f"Image {number} of `{where}`"
                    needed.setdefault(key, ImageSource(key, image.url, salt, name, field))
            if len(needed) > MAX_IMAGES:
                raise RequestError(f"A request may have {MAX_IMAGES} distinct images.", field)
        if needed:
            raise ImagesNeeded(list(needed.values()))

    def lay_out(
        self, prompt: Prompt, images: list[ImagePart], field: str, special: bool, limit: int
    ) -> ImagePrompt:
        """A text has a mark or a placeholder for each image. It is tokenized only up to `limit`."""
        layouts = [image.layout for image in images if image.layout]
        if isinstance(prompt, str):
            pieces = self._text_pieces(prompt, len(layouts), field, special, limit)
        elif prompt.count(self._spec.image_token_id) == sum(each.tokens for each in layouts):
            self._encoder.check_ids(prompt, field)
            return self._already_laid_out(np.array(prompt, np.int32), layouts, field)
        else:
            pieces = self._id_pieces(prompt, len(layouts), field)
        runs, spans, length = [np.array(pieces[0], np.int32)], [], len(pieces[0])
        for layout, after in zip(layouts, pieces[1:], strict=True):
            own = self._tokens_of(layout, field)
            places = (own == self._spec.image_token_id).nonzero()[0] + length
            spans.append(_span(layout, places))
            runs += [own, np.array(after, np.int32)]
            length += len(own) + len(after)
        return ImagePrompt(np.concatenate(runs), tuple(spans))

    def _text_pieces(
        self, text: str, count: int, field: str, special: bool, limit: int
    ) -> list[list[int]]:
        """The tokens before, between and after the images."""
        mark = IMAGE_MARK if IMAGE_MARK in text else self._encoder.image_placeholder
        if (found := text.count(mark)) != count:
            raise RequestError(
                f"`{field}` has {count} images, and its prompt has {found} places for them. Each "
                f"needs one {self._encoder.image_placeholder}.",
                field,
            )
        pieces: list[list[int]] = []
        for index, piece in enumerate(text.split(mark)):
            piece = self._margin * (index > 0) + piece + self._margin * (index < count)
            pieces.append(self._encoder.encode_up_to(max(limit, 0), piece, field, False))
            limit -= len(pieces[-1])
        if special:
            before, after = self._encoder.special_frames[0]
            pieces[0], pieces[-1] = before + pieces[0], pieces[-1] + after
        return pieces

    def _id_pieces(self, token_ids: list[int], count: int, field: str) -> list[list[int]]:
        self._encoder.check_ids(token_ids, field)
        placeholder = self._spec.placeholder_id
        places = (np.array(token_ids) == placeholder).nonzero()[0].tolist()
        if len(places) != count:
            raise RequestError(
                f"`{field}` must have the token {placeholder} once for each of its {count} images, "
                f"or else all of their tokens. It has that token {len(places)} times.",
                field,
            )
        margin = self._encoder.encode(self._margin, field) if self._margin else []
        bounds = itertools.pairwise([-1, *places, len(token_ids)])
        return [
            margin * (start >= 0) + token_ids[start + 1 : end] + margin * (end < len(token_ids))
            for start, end in bounds
        ]

    def _already_laid_out(
        self, token_ids: np.ndarray, layouts: list[ImageLayout], field: str
    ) -> ImagePrompt:
        """As a trainer sends them, which has run the processor itself."""
        places = (token_ids == self._spec.image_token_id).nonzero()[0]
        parts = np.split(places, np.cumsum([layout.tokens for layout in layouts])[:-1])
        spans = tuple(map(_span, layouts, parts))
        if self._spec.family != "idefics3" and any(s.end - s.start != s.tokens for s in spans):
            raise RequestError(f"The image tokens in `{field}` don't fit its images' sizes.", field)
        return ImagePrompt(token_ids, spans)

    def _tokens_of(self, layout: ImageLayout, field: str) -> np.ndarray:
        """What takes the place of the placeholder."""
        spec = self._spec
        if spec.family != "idefics3":
            run = np.full(layout.tokens, spec.image_token_id, np.int32)
            if spec.family == "qwen":  # its template writes the delimiters
                return run
            return np.concatenate(
                [spec.delimiter_ids[:1], run, spec.delimiter_ids[1:]], dtype=np.int32
            )
        (rows, columns), tile = layout.grid, self._encoder.image_placeholder
        lines = [
            "".join(f"{_TILE_EDGE}<row_{row + 1}_col_{n + 1}>{tile}" for n in range(columns)) + "\n"
            for row in range(rows)
        ]
        text = "\n".join(
            filter(None, ["".join(lines), f"{_TILE_EDGE}<global-img>{tile}{_TILE_EDGE}"])
        )
        token_ids = np.array(self._encoder.encode(text, field), np.int32)
        return token_ids.repeat(np.where(token_ids == spec.image_token_id, spec.tile_tokens, 1))


def fit(prompt: ImagePrompt, limit: int, field: str, truncate_from: str | None) -> ImagePrompt:
    """Refuse or truncate a prompt of over `limit` tokens. Truncation drops only whole images."""
    token_ids, spans = prompt
    if len(token_ids) > limit and not truncate_from:
        raise RequestError(
            f"This model's maximum context length is {limit} tokens, and `{field}` has at least "
            f"{len(token_ids)}, with {sum(span.tokens for span in spans)} for its images.",
            field,
            too_long=True,
        )
    start = max(len(token_ids) - limit, 0) if truncate_from == "left" else 0
    end = min(start + limit, len(token_ids))
    if any(span.start < cut < span.end for span in spans for cut in (start, end)):
        raise RequestError("`truncate_prompt_tokens` would cut an image.", "truncate_prompt_tokens")
    if any(span.end == end for span in spans):  # a last token may be run again, as if it were text
        raise RequestError(f"`{field}` must not end with an image's tokens.", field)
    kept = (span for span in spans if start <= span.start < end)
    moved = (ImageSpan(s.digest, s.start - start, s.end - start, s.tokens, s.grid) for s in kept)
    return ImagePrompt(token_ids[start:end], tuple(moved))


def _span(layout: ImageLayout, places: np.ndarray) -> ImageSpan:
    return ImageSpan(layout.digest, int(places[0]), int(places[-1]) + 1, layout.tokens, layout.grid)
