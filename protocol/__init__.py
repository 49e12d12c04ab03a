"""What the processes agree on: settings, wire structs and sockets."""

VERSION = "0.1.0"
