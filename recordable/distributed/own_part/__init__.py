"""Before a restore: cut the stored tree down to this rank's part of it.

Each rank walks the tree beside its own target, and the ranks compare what they have. That tells each which entries
are another's, and which of the saving ranks it takes the place of. What is not its own is taken out of its view, so
that the match and the accounting never see it. What no rank takes stays, and is reported.
"""
