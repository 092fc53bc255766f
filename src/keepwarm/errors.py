"""The errors that keepwarm raises on purpose. Each message names the cause and what to do next."""


class KeepwarmError(Exception):
    """Base class. The command line prints these without a traceback."""


class SettingsError(KeepwarmError):
    """A flag, variable or settings file is wrong."""


class StoreError(KeepwarmError):
    """The store cannot be opened, read or written."""


class StoreBusy(StoreError):
    """Another writer holds the store, and this thread has asked never to wait. Nothing was written."""
