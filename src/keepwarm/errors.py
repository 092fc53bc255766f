"""The errors that keepwarm raises on purpose. Each message names the cause and what to do next."""


class KeepwarmError(Exception):
    """Base class. The command line prints these without a traceback."""


class SettingsError(KeepwarmError):
    """A flag, variable or settings file is wrong."""


class StoreError(KeepwarmError):
    """The store cannot be opened, read or written."""


class StoreUnreachable(StoreError):
    """The store's server is down, out of reach or full, and may come back. It has not refused these settings."""


class StoreDamaged(StoreError):
    """Something that was stored cannot be read back."""

    def __init__(self, why: object) -> None:
        super().__init__(f"The store is damaged: {why}. Restore a backup.")


class ConversationForgotten(StoreError):
    def __init__(self) -> None:
        super().__init__("The conversation was forgotten while its request was under way. Send it again.")


class StoreBusy(StoreError):
    """Another writer holds the store, and this thread has asked never to wait. Nothing was written."""
