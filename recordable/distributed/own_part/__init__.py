"""Before a restore: cut the stored tree down to this rank's part of it.

Each rank walks the tree beside its own target, and claims what it has. What it lacks and another rank claims is
taken out of its view, so that the match and the accounting never see it. What nobody claims stays, and is reported.
"""
