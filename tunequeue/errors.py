"""The errors that tunequeue raises. Each message names a cause and a next step."""


class TunequeueError(Exception):
    """Base of every error that tunequeue raises of its own."""


class OptionError(TunequeueError, ValueError):
    """An argument or flag has a value that cannot be used."""


class PoolError(TunequeueError):
    """The pool's Redis cannot be used, or no worker can take a run."""


class ShippingError(TunequeueError):
    """An objective, its source or a checkpoint cannot travel to where it is needed."""


class TrialError(TunequeueError):
    """A trial failed without an exception that could be raised in its place."""


class RemoteTraceback(Exception):
    """The text of a traceback from a worker, chained as the cause of the exception it belongs to."""


class Preempted(BaseException):
    """Ends an attempt whose trial goes on later. Not an `Exception`, so that objectives let it through."""


class Released(Preempted):
    """Ends a rank because another rank of its gang has ended."""
