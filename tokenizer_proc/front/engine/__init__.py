"""The engine client: sends sequences to schedulers, collects output, and resumes after a crash."""
