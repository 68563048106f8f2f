"""The one exception that a user's mistake raises."""


class SpecjaxError(ValueError):
    """A mistake in the input. The message names the cause and the remedy."""
