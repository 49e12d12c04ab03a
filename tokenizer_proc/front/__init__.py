"""The front: the API server process.

A request passes through its parts in this order:

    transport/   receives a body over HTTP or ZeroMQ, and validates it
    api/         translates it into a `GenerationRequest` (request.py), and later writes the reply
    service.py   starts the request, without knowing which API it came from
    prepare/     renders, tokenizes and checks it, which gives one `Sequence` for each choice
    engine/      submits the sequences, collects their output, and resumes them after a crash
"""
