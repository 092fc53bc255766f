"""How the toolbox reports trouble."""

import logging

from keepwarm.errors import KeepwarmError

log = logging.getLogger("keepwarm.toolbox")


class ToolboxError(KeepwarmError):
    """The application asked the toolbox for something that it cannot do."""
