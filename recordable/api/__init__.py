"""The calls that users make, each a thin path from objects through records to a store, or back."""
