"""The receiver process, which takes a trainer's broadcasts in a worker's place."""
