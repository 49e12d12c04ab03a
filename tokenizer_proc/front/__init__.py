"""The front: HTTP and ZMQ doors, validation, chat templates and tokenizing."""
