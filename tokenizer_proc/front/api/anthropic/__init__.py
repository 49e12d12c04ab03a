"""Anthropic's Messages API: body.py validates, translation.py translates and reply.py answers."""
