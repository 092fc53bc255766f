"""The lines of keepwarm.toml that give the settings the values which the findings call for."""

import json
from typing import NamedTuple

from keepwarm.analysis.doctor.findings import Value
from keepwarm.api.profiles import UNKNOWN_PLATFORM, Capabilities, Model, Platform, Profile

_NEW_PLATFORM = "custom"


class Override(NamedTuple):
    table: str  # the heading, which is empty for a key at the top of the file
    key: str
    value: Value | list[str]
    turns_on: bool = False  # It lets keepwarm use a route that the profile did not allow.


def overrides_for(wanted: dict[str, Value], profile: Profile, host: str) -> list[Override]:
    """What the profile says already is left out."""
    is_new_platform = profile.platform_name == UNKNOWN_PLATFORM
    model = f"[models.{_toml(profile.model_id)}]"
    platform = f"[platforms.{_toml(_NEW_PLATFORM if is_new_platform else profile.platform_name)}]"
    found: list[Override] = []
    for key, value in wanted.items():
        if key in Capabilities.__struct_fields__:
            if not value and getattr(profile.can, key):
                # The trial cannot tell whether model or platform is at fault, and this covers other models too.
                found.append(Override(platform, key, value))
            elif value and not profile.model.ignores_system_messages:
                both = ((model, profile.model), (platform, profile.platform))
                found += [Override(table, key, value, turns_on=True) for table, has in both if not getattr(has, key)]
        elif key in Model.__struct_fields__:
            found += [Override(model, key, value)] if getattr(profile.model, key) != value else []
        elif key in Platform.__struct_fields__:
            found += [Override(platform, key, value)] if getattr(profile.platform, key) != value else []
        else:
            found.append(Override("", key, value))
    if not is_new_platform:
        return found
    if any(each.table == platform and each.turns_on for each in found):
        return [Override(platform, "hosts", [host], turns_on=True), *found]
    # keepwarm neither marks nor splits on an unknown platform, and giving the platform a name would start both.
    return [each for each in found if each.table != platform]


def as_toml(overrides: list[Override]) -> str:
    """Keys with no table come first, as TOML requires."""
    sections = []
    for table in sorted({each.table for each in overrides}):
        lines = [f"{each.key} = {_toml(each.value)}" for each in overrides if each.table == table]
        sections.append("".join(f"{line}\n" for line in [table, *lines] if line))
    return "\n".join(sections)


def _toml(value: object) -> str:
    """These strings, numbers, booleans and lists are written as in JSON."""
    return json.dumps(value, ensure_ascii=False)
