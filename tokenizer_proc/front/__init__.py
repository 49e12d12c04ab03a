"""The front: the API server process.

A request passes through its parts in this order:

    transport/   receives a body over HTTP or ZeroMQ
    offload.py   runs its reader (bodies.py), which takes the next two steps, off the loop if large
    api/         translates it into a `GenerationRequest` (request.py), and later writes the reply
    prepare/     renders, tokenizes and checks it, which gives one `Sequence` for each prompt
    service.py   starts the request, without knowing which API it came from
    engine/      submits the sequences, collects their output, and resumes them after a crash

response_store.py keeps the responses that callers ask to store.
"""
