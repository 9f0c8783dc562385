"""How a rule declines."""


class Unsupported(NotImplementedError):
    """Its message follows the primitive's name in the list of what could not be converted."""
