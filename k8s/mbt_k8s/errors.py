"""Errors whose messages are fit to show to a user."""


class ClusterError(Exception):
    """The cluster, or something in it, cannot be used as it is."""


class RefusedError(ClusterError):
    """The API server will never accept this object."""


class NotInstalledError(ClusterError):
    """The namespace has no pod of one of the chart's components."""
