"""The schemas: a decoded body to a job, and events to the records of a reply."""
