"""Errors that the command line shows without a traceback."""


class CommandError(Exception):
    """Something that the user can put right. The message names the cause."""
