from keepwarm.errors import KeepwarmError


class SearchError(KeepwarmError, ValueError):
    """A catalogue, a query or the embedding model cannot be used."""
