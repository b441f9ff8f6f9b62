"""The stored format as types: names, manifests, records and arrays. It imports no torch, and builds no object."""
