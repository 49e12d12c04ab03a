"""Turns a request into the engine's sequences: templates, tokenizing, defaults and limits."""
