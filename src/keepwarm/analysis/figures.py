"""Numbers as the terminal and the pages show them."""

from collections.abc import Callable
from typing import Literal

Unit = Literal["usd", "share", "ms", "count", "rate"]
Money = Callable[[float | None], str]


def figure(value: float | None, unit: Unit = "count", *, signed: bool = False, usd: Money | None = None) -> str:
    if value is None:
        return "-"
    sign, size = "-" if value < 0 else "+" if signed else "", abs(value)
    match unit:
        case "usd" if usd:
            text = usd(size)
        case "usd":
            text = f"${size:.4f}" if 0 < size < 0.1 else f"${size:,.2f}"
        case "share":
            text = f"{size:.1%}"
        case "ms":
            text = f"{size:.0f}ms" if size < 999.5 else f"{size / 1000:.1f}s"
        case "rate":
            text = f"{size:,.2f}"
        case "count":
            text = f"{size:,.0f}"
    return text if text in ("0", "0.00", "0ms", "0.0%", "$0.00", "$0.0000", "<$0.0001") else sign + text


def dollars(amount: float | None) -> str:
    return "unpriced" if amount is None else figure(amount, "usd")


def money_format(largest: float | None) -> Money:
    """For amounts that are seen together, so that all have the same number of decimals."""
    decimals = 4 if 0 < abs(largest or 0) < 1 else 2

    def show(amount: float | None) -> str:
        if amount is None:
            return "unpriced"
        if amount and not round(amount, decimals):
            return f"<${10**-decimals:.{decimals}f}" if amount > 0 else f"${0:.{decimals}f}"
        return f"{'-' * (amount < 0)}${abs(amount):,.{decimals}f}"

    return show


def span(low: float | None, high: float | None, unit: Unit, *, signed: bool = False, usd: Money | None = None) -> str:
    return "" if low is None else " to ".join(figure(end, unit, signed=signed, usd=usd) for end in (low, high))
