"""The way to a SageMaker endpoint: the archive, the calls that deploy it, and a client."""
