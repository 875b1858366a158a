"""The package's one exception."""


class DataError(ValueError):
    """Files are missing, damaged or do not belong together. The message names them."""
