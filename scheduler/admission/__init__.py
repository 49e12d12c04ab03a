"""Grammar admission: a request starts only when every rank has its grammar."""
