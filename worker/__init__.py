"""The worker process, one a GPU: weights, KV tensors, CUDA graphs and the sampler."""
