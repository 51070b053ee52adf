"""The errors that shoal raises. Each names its cause and, where there is one, the remedy."""


class ShoalError(Exception):
    """The base of every error that shoal raises on purpose."""


class InvalidArgument(ShoalError, ValueError):
    """The caller passed something that cannot work."""


class Mismatch(ShoalError):
    """Ranks or partitions disagree about what they are computing."""


class PeerLost(ShoalError):
    """Another process died, left, or could not be reached."""


class PeerTimeout(PeerLost, TimeoutError):
    """Another process did not answer in time."""


class CheckpointError(ShoalError):
    """A checkpoint cannot be written, is damaged, or belongs to another computation."""


class JobRejected(ShoalError):
    """The cluster refused a job at submission."""


class NotFound(ShoalError, LookupError):
    """There is no such job, worker, node or queue."""


class Unavailable(ShoalError):
    """The controller, a node or the disk cannot serve the request now."""


class StillRunning(ShoalError, TimeoutError):
    """A job did not end in the time that its caller would wait."""


class ConfigError(ShoalError):
    """A config file cannot be used."""


class Forbidden(ShoalError):
    """The user lacks permission for the request."""


class Unauthenticated(Forbidden):
    """The request's access token is missing or wrong."""
