"""The tools beside `stretto serve`. Each has `add_arguments(parser)` and `run(arguments)`."""


class CommandError(Exception):
    """A tool can't do its job. Shown without a traceback, with exit status 2."""
