"""Every error that Kernlet raises on purpose."""


class Error(Exception):
    """The base of Kernlet's errors."""


class ValidationError(Error, ValueError):
    """The arguments of a call are wrong."""


class UnsupportedError(Error):
    """The request is valid, but Kernlet or this device cannot serve it."""


class ModelError(Error):
    """A model file cannot be read or contradicts its format."""


class DeviceError(Error):
    """A driver is missing or has failed."""
