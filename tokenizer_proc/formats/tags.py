"""Builds the parts of a structural tag, the form in which a format's grammar reaches a compiler."""

from typing import Any

Tag = dict[str, Any]


def const(text: str) -> Tag:
    return {"type": "const_string", "value": text}


def regex(pattern: str) -> Tag:
    return {"type": "regex", "pattern": pattern}


def any_text(*excludes: str) -> Tag:
    return {"type": "any_text", "excludes": excludes}


def enclosed(begin: str, content: Tag, end: str = "") -> Tag:
    return {"type": "tag", "begin": begin, "content": content, "end": end}


def sequence(*elements: Tag) -> Tag:
    return {"type": "sequence", "elements": elements}


def either(*elements: Tag) -> Tag:
    return {"type": "or", "elements": elements} if len(elements) > 1 else elements[0]


def optional(content: Tag) -> Tag:
    return {"type": "optional", "content": content}


def separated(tags: list[Tag], separator: str, several: bool) -> Tag:
    """One of the tags, which come from `enclosed`, or with `several` one or more."""
    if not several:
        return either(*tags)
    return {
        "type": "tags_with_separator",
        "tags": tags,
        "separator": separator,
        "at_least_one": True,
    }
