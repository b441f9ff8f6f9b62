"""The `Recordable` protocol, and the records and functions that come with it."""
