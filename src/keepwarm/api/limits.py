"""Fixed numbers of the Messages API."""

MAX_MARKERS = 4
LOOKBACK = 20  # positions that a marker probes for an earlier entry, its own included
LIFETIME_SECONDS = {"5m": 300, "1h": 3600}
SHORT, LONG = LIFETIME_SECONDS["5m"], LIFETIME_SECONDS["1h"]
DAY_SECONDS = 86400

MAX_BODY_BYTES = 128 * 2**20
MAX_BATCH_BYTES = 256 * 2**20
MAX_ADDED_TOOLS = 10_000
MAX_ADDED_TOOL_BYTES = 4 * 2**20

MAX_JSON_DEPTH = 200  # keepwarm's own: well under what any Python's parser allows
