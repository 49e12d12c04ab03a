"""The HTTP and ZeroMQ servers, and the validation of the bodies that they receive."""

STALL_SECONDS = 60.0  # a client that reads nothing for this long has its requests dropped
