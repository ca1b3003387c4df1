"""What the library raises when it refuses something."""


class InputError(ValueError):
    """A row, label, weight or setting was refused. The model is unchanged."""


class LimitError(InputError):
    """The input is past a stated limit."""


class ModelFileError(ValueError):
    """A model file is damaged, is from a newer release, or is no model file."""
