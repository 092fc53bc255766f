"""Numbers as the terminal and the pages show them."""

from typing import Literal

Unit = Literal["usd", "share", "ms", "count", "rate"]


def figure(value: float | None, unit: Unit = "count", *, signed: bool = False) -> str:
    if value is None:
        return "-"
    sign, size = "-" if value < 0 else "+" if signed else "", abs(value)
    match unit:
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
    return sign + text


def dollars(amount: float | None) -> str:
    return "unpriced" if amount is None else figure(amount, "usd")


def span(low: float | None, high: float | None, unit: Unit, *, signed: bool = False) -> str:
    return "" if low is None else f"{figure(low, unit, signed=signed)} to {figure(high, unit, signed=signed)}"
