"""The HTTP and ZeroMQ servers, and the validation of the bodies that they receive."""
