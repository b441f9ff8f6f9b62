"""The work behind the commands that have no public call. Nothing here prints."""
