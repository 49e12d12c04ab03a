"""What all processes share: settings, message structs and sockets."""

VERSION = "0.1.0"
