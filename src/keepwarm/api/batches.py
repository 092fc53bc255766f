"""A batch: a list of Messages requests."""

from collections.abc import Mapping

from msgspec import DecodeError, Raw

from keepwarm.api.codec import encode, fields_of, hide_surrogates, items_of, restore_surrogates, with_field
from keepwarm.api.request import TooDeep, Unreadable


class Batch:
    def __init__(self, body: bytes) -> None:
        try:
            self._source = hide_surrogates(body)
            self._items = items_of(fields_of(self._source)["requests"])
            self.bodies = [bytes(fields_of(item)["params"]) for item in self._items]
        except RecursionError as error:
            raise TooDeep from error
        except (DecodeError, KeyError) as error:
            raise Unreadable("it is not a list of requests with params") from error

    def with_bodies(self, bodies: Mapping[int, bytes]) -> bytes:
        items = [*self._items]
        for index, body in bodies.items():
            items[index] = Raw(with_field(items[index], "params", Raw(body)))
        return restore_surrogates(with_field(self._source, "requests", Raw(encode(items))))
