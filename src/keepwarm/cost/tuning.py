"""Every number that was chosen for its effect on bills. `python -m bench.fleet` shows what changing one does."""

from keepwarm.api.limits import LONG, SHORT

# Classes and counts.

# A return is counted in the first interval that it falls in. The later ones matter only to keep-alive.
INTERVAL_ENDS = (SHORT, 600, 1400, 2400, LONG, 2 * LONG, 4 * LONG, 8 * LONG, 16 * LONG)
LAST_ORDER = 3  # New stretches from this one on are of one class.
CLOSE_PLACES = 4  # So many places at each end of new text are all remembered, and only a few of those between.

# The forecast.

# With no evidence: the chance of a return within five minutes, and then in each later interval, given none before.
# The later ones are about those of people who code, and fall just short of paying for an hour's entry.
LIKELY = 0.8
UNLIKELY = 0.15
AFTER_A_PAUSE = (0.13, 0.15, 0.02, 0.01, 0.02, 0.01, 0.01, 0.01)
PRIOR_SENDINGS = 2  # how many observations the prior for the first five minutes counts as
PRIOR_PAUSES = 4  # and the prior for a later interval
MEMORY_SENDINGS = 100  # Older evidence is not read once there is this much.
# Text whose interval has only partly passed counts as this power of that part, since it may well come back yet.
PATIENCE = 3
MOST_RETURNS = 100  # that any text is expected to make
MOST_REQUESTS_TO_COME = 30  # that a young conversation is expected to send

# The choice. Gains are in uncached tokens.

# The next request may always part from this one at a point, so an entry loses a little for each that it is past.
PAST_A_POINT = 0.99
GAIN_TO_ADD = 10  # a marker
GAIN_TO_DROP = 30  # one of the client's markers
# What a rebase or a split must gain, since sizes are estimates and each changes what the model gets.
LEAST_GAIN = 250
LEAST_SHARE = 0.1  # of the price of a request that is too small for a rebase to gain so much
NEAR_THE_MINIMUM = 0.85  # A marker on too short a prefix does no harm, and sizes are estimates.
SMALLEST_REFRESHED_TOKENS = 2000  # A prompt with less to lose is not worth a request.
