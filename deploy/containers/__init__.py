"""Container and Kubernetes files, and the step that builds the image's kernels."""
