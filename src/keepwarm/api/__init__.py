"""The Messages API as data. Pure, and the only place on the path of a request that spells its fields."""
