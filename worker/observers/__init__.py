"""Plug-ins that see the sampler. The names exported here are public."""

from ..sampling import Batch
from .contract import Commit, DeviceOutput, HostOutput, Observer, PerToken

__all__ = ["Batch", "Commit", "DeviceOutput", "HostOutput", "Observer", "PerToken"]
