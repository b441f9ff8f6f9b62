"""Which stored names may be imported, and importing them."""
