"""Replies that were logged or recorded without their content type."""

from keepwarm.api.bill import BillTap


def is_whole(reply: bytes) -> bool:
    """Whether it is one JSON message, as opposed to server-sent events."""
    return reply.lstrip().startswith(b"{")


def read_reply(reply: bytes) -> BillTap:
    tap = BillTap()
    if is_whole(reply):
        tap.read_whole(reply)
    else:
        tap.feed(reply)
        tap.close()
    return tap
