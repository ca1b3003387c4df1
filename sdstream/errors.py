"""What the library raises when it refuses something."""


class InputError(ValueError):
    """A row, label, weight or setting was refused. The model is unchanged."""


class LimitError(InputError):
    """The input is past a stated limit."""


class ModelFileError(ValueError):
    """A model file is damaged, is from a newer release, or is no model file."""


def expect(condition: object, what: str) -> None:
    """Kernels check no bounds, so whatever they will rely on is checked while loading."""
    if not condition:
        raise ModelFileError(f"the model file is inconsistent: {what}")
