"""Replies that were logged or recorded without their content type."""

from keepwarm.api.bill import BillTap
from keepwarm.api.reply import is_whole


def read_reply(reply: bytes) -> BillTap:
    tap = BillTap()
    if is_whole(reply):
        tap.read_whole(reply)
    else:
        tap.feed(reply)
        tap.close()
    return tap
