"""OpenAI's Responses API.

body.py validates a request; tools.py and translation.py translate it; reply.py answers it, and
routes.py joins those to the store of responses.
"""
