"""Observers: plug-ins that compute a value for each token. The names exported here are public."""

from ..sampling import Batch
from .contract import Commit, DeviceOutput, HostOutput, Observer, PerToken

__all__ = ["Batch", "Commit", "DeviceOutput", "HostOutput", "Observer", "PerToken"]
