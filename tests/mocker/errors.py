"""The one error that the harness reports without a traceback."""


class HarnessError(Exception):
    """Something kept a run from taking place. The message is for the person who started it."""
