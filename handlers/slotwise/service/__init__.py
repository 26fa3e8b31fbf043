"""The path that every request takes, and the state of the requests in progress."""
